import assert from 'node:assert/strict';
import type { IncomingMessage } from 'node:http';
import { finished } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { gunzipSync } from 'node:zlib';
import { Pool } from 'undici';
import { contentTypeOf, formatOf } from '../../../src/wire/encoding.ts';
import { fields } from '../../../src/wire/fields.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { type RawObject, readObject } from '../../../src/wire/raw-object.ts';
import { splitWatch } from '../../../src/wire/watch-splitter.ts';
import { eventually, type RequestOptions, times } from '../../support/index.ts';
import { type Contender, Hub, nodeName, type Variant } from './contenders.ts';
import { isFiltered } from './scene.ts';

export interface Question {
  agent: string;
  path: string;
}

/** A response as it arrived. Nothing is decoded while the clock runs. */
export class Answer {
  readonly chunks: Buffer[] = [];
  readonly arrivals: number[] = [];

  constructor(readonly response: IncomingMessage) {
    response.on('error', () => {});
    response.on('data', (chunk) => {
      this.chunks.push(chunk);
      this.arrivals.push(performance.now());
    });
  }

  get bytes() {
    const bytes = Buffer.concat(this.chunks);
    return this.response.headers['content-encoding'] === 'gzip' ? gunzipSync(bytes) : bytes;
  }

  get encoding() {
    return formatOf(this.response.headers['content-type'] ?? '')!.encoding;
  }

  async list() {
    const items: RawObject[] = [];
    return { items, ...(await ListBody.split(this.encoding, this.bytes).read((batch) => items.push(...batch))) };
  }

  async objects() {
    const object = readObject(this.encoding, this.bytes);
    return object.type.kind.endsWith('List') ? (await this.list()).items : [object];
  }

  /** Waits for a watch to bring this text. False where it ends first. */
  async reaches(last: string) {
    await eventually(() => this.response.closed || this.bytes.includes(last));
    return this.bytes.includes(last);
  }

  /** A watch's changes up to the one with `last`, each with the time at which its last byte came. */
  async events(last: string) {
    const { chunks, arrivals } = this;
    let at = 0;
    async function* replay() {
      for (at = 0; at < chunks.length || (await eventually(() => at < chunks.length)); at++) yield chunks[at];
    }
    const events: { object: RawObject; time: number }[] = [];
    for await (const batch of splitWatch(this.encoding, replay())) {
      for (const { type, object } of batch) if (type !== 'BOOKMARK') events.push({ object, time: arrivals[at] });
      if (events.at(-1)?.object.bytes.includes(last)) break;
    }
    return events;
  }
}

/** Like kubelet, it accepts gzip. */
function headersOf({ encoding }: Variant, { agent }: Question) {
  return { 'user-agent': agent, accept: contentTypeOf(encoding), 'accept-encoding': 'gzip' };
}

/** Resolves at the headers. */
export async function open(to: Contender, variant: Variant, question: Question, options?: RequestOptions) {
  const headers = {
    ...headersOf(variant, question),
    ...(options && { 'content-type': contentTypeOf(variant.encoding) }),
  };
  return new Answer(await to.client(variant.port).open(question.path, { ...options, headers }));
}

/** Resolves at the last byte. Anything but 200 throws an error that has the `status`. */
export async function ask(
  to: Contender,
  variant: Variant,
  question: Question,
  options?: RequestOptions,
  retries = 30,
): Promise<Answer> {
  const answer = await open(to, variant, question, options);
  await finished(answer.response);
  const status = answer.response.statusCode;
  if (status === 200) return answer;
  // Yurthub's answer until a shared cache is filled, on first use. client-go tries again too.
  if (status === 429 && retries > 0) return sleep(1000).then(() => ask(to, variant, question, options, retries - 1));
  throw Object.assign(new Error(`${to.name} answers ${question.path} with ${status}: ${answer.bytes}`), { status });
}

/** On four connections, while `more` holds of the number begun. Resolves to that number. */
export async function repeat(more: (begun: number) => boolean, send: () => Promise<unknown>) {
  let begun = 0;
  await Promise.all(
    times(4, async () => {
      for (; more(begun); await send()) begun++;
    }),
  );
  return begun;
}

/** Asks as often as it can for so many ms, with a client light enough not to be the limit. Resolves to how often. */
export async function flood(to: Contender, variant: Variant, question: Question, duration: number) {
  const { url, ca, token } = to.client(variant.port).options;
  const pool = new Pool(url, { connect: { ca } });
  const headers = { ...headersOf(variant, question), ...(token && { authorization: `Bearer ${token}` }) };
  const send = () =>
    new Promise((resolve, reject) => {
      pool.dispatch(
        { path: question.path, method: 'GET', headers },
        {
          onRequestStart() {},
          onResponseStart: (_, status) => status === 200 || reject(new Error(`${to.name} answers with ${status}`)),
          onResponseEnd: resolve,
          onResponseError: (_, error) => reject(error),
        },
      );
    });
  const end = performance.now() + duration;
  return repeat(() => performance.now() < end, send).finally(() => pool.destroy());
}

const whole = fields<any>(['']);

/** Throws unless `actual` is what the server gave, `original`, as this contender's filters should leave it. */
export function checkEquivalent(from: Contender, variant: Variant, actual: RawObject[], original: RawObject[]) {
  const what = `${from.name}'s answer in ${variant.encoding} on the ${variant.port} port`;
  assert.equal(actual.length, original.length, `${what} has ${actual.length} objects, not ${original.length}`);
  const key = ({ meta }: RawObject) => `${meta.name}@${meta.resourceVersion}`;
  const originals = new Map(original.map((object) => [key(object), object]));
  for (const object of actual) {
    const source = originals.get(key(object));
    assert(source, `${what} has ${key(object)}, which the server's lacks`);
    originals.delete(key(object));
    assert.equal(object.encoding, variant.encoding, `${what} is in ${object.encoding}`);
    const expected = whole.read(source);
    if (from instanceof Hub && isFiltered(source.meta.name)) filter(expected, from);
    assert.deepEqual({ what, ...comparable(whole.read(object)) }, { what, ...comparable(expected) });
  }
}

function filter(object: any, hub: Hub) {
  if (object.endpoints) object.endpoints = object.endpoints.filter((it: any) => it.nodeName === nodeName);
  for (const variable of object.spec?.containers?.[0].env ?? []) {
    if (variable.name === 'KUBERNETES_SERVICE_HOST') variable.value = '127.0.0.1';
    if (variable.name === 'KUBERNETES_SERVICE_PORT') variable.value = String(hub.flags['proxy-secure-port']);
  }
}

/** Without what the two may differ in: a list item's kind, and the order of variables. */
function comparable({ kind, apiVersion, ...object }: any) {
  object.spec?.containers?.[0].env.sort((a: any, b: any) => a.name.localeCompare(b.name));
  return object;
}
