// Sends a read to the hub, asks the server for its verdict, and hands the answer to the judge.
import type { IncomingMessage } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { load } from 'js-yaml';
import { type Client, type SeenEvent, Watch } from '../../support/index.ts';
import { decodeEvent, decodeList, decodeObject, type Item } from '../decode.ts';
import { type Caller, whoIs } from './callers.ts';
import { isShared } from './history.ts';
import { accept, oddities, pathOfRead, pick, type Read, selects } from './requests.ts';
import { counts, history, judge, link, run } from './world.ts';

/** Stands for the status where the connection broke. */
const BROKEN = 599;
const OPEN_WATCHES = 8;

export const isRefusal = (status: number) => status === 401 || status === 403;
/** By principal and resource, the version of the last list. */
const listed = new Map<string, number>();
const describe = (items: Item[]) => items.map(({ name, version }) => `${name}@${version}`).join(' ');

function seenBy({ principal }: Caller, { resource, verb, from }: Read) {
  const latest = history.latestOf(resource);
  const seen = listed.get(`${principal} ${resource}`) ?? latest;
  // Beyond the resource's last change the server's watch cache would keep such a list waiting, and then fail it.
  return verb === 'list' && from === 'seen' ? Math.min(seen, latest) : seen;
}

function open(client: Client, read: Read, seen: number, next?: string) {
  const { headers, body } = oddities[read.oddity!] ?? {};
  return client.open(pathOfRead(read, { run, seen, next }), {
    accept: accept(read.encoding, read.verb === 'list'),
    // A connection that carried something odd may be closed under the next request.
    headers: { 'user-agent': read.agent, ...headers, ...(read.oddity && { connection: 'close' }) },
    body,
  });
}

/** The server's status for the same read, with nothing odd about it. */
async function verdictOn(caller: Caller, read: Read, seen = history.latest) {
  const response = await open(caller.direct, { ...read, oddity: undefined }, seen);
  if (read.verb === 'watch') response.destroy();
  else await buffer(response);
  return response.statusCode!;
}

/** A Table or YAML, as the plain JSON that says the same. */
function plain(read: Read, body: Buffer) {
  if (read.encoding === 'yaml') return Buffer.from(JSON.stringify(load(body.toString())));
  if (read.encoding !== 'table') return body;
  const { metadata, rows } = JSON.parse(body.toString());
  const items = (rows ?? []).map((row: any) => row.object);
  return Buffer.from(JSON.stringify(read.verb === 'list' ? { metadata, items } : (items[0] ?? { metadata })));
}

interface Answer {
  status: number;
  remembered?: boolean;
  items: Item[];
  /** Of a list that came to its end. */
  version?: number;
  stream?: IncomingMessage;
}

/** Follows a list through its pages. If a later one fails, the earlier ones are all there is. */
async function ask(client: Client, read: Read, seen: number) {
  const answer: Answer = { status: BROKEN, items: [] };
  for (let next: string | undefined; next !== '';) {
    const response = await open(client, read, seen, next).catch(() => undefined);
    if (!response) break;
    const status = response.statusCode!;
    const remembered = Boolean(response.headers['cache-status']?.includes('hit'));
    if (read.verb === 'watch' && status === 200) return { ...answer, status, remembered, stream: response };
    const body = await buffer(response).catch(() => undefined);
    // An HTTP/2 stream that is cut off may end as if it were whole.
    if (!body || (response as any).rstCode) break;
    if (!next) Object.assign(answer, { status, remembered });
    if (status !== 200) break;
    if (read.verb === 'get') return { ...answer, items: [decodeObject(plain(read, body))] };
    const page = decodeList(plain(read, body));
    answer.items.push(...page.items);
    next = page.next;
    if (!next) answer.version = page.version;
  }
  return answer;
}

/** Resolves to the hub's status. */
export async function perform(caller: Caller, read: Read) {
  takeEvents();
  const { state } = link;
  const seen = seenBy(caller, read);
  const verdict = state === 'offline' ? undefined : await verdictOn(caller, read, seen);
  const inGrace = isShared(read.resource) && performance.now() < (caller.account?.graceUntil ?? 0);
  const { status, remembered, items, version, stream } = await ask(pick(caller.ports), read, seen);

  const path = pathOfRead({ ...read, oddity: undefined }, { run, seen }).replace(/^.*?\/v1/, '');
  const asked = `${decodeURIComponent(path)} (${[read.agent, read.encoding, read.oddity].filter(Boolean).join(', ')})`;
  const got = `${status}${remembered ? ' remembered' : ''} ${describe(items)}${version ? ` list@${version}` : ''}`;
  judge.log(`${caller.label} GET ${asked} -> ${got}`, whoIs(caller), read.resource);

  const tells = status === 200 || (status === 404 && read.verb === 'get');
  const how = `${state === 'offline' || remembered ? 'remembered' : 'live'} ${read.encoding === 'table' ? 'Table ' : ''}${read.verb}`;
  const breach = (kind: string) =>
    judge.breach(`${kind}, ${how}`, caller, read, `got ${status}${verdict ? `, and ${verdict} directly` : ''}`);
  const isLive = state === 'online' || (state === 'changing' && !remembered && (tells || status === verdict));
  if (!isLive) {
    if (tells) judge.checkAccess(caller, read);
    if (tells && read.unknown) breach('answered an unknown parameter');
  } else if (verdict! < 500) {
    if (remembered) breach('answered from the cache with the link up');
    // The server's own verdict can change meanwhile, as its caches of tokens and of the node's pods catch up.
    if (status !== verdict && status !== (await verdictOn(caller, read, seen))) {
      if (isRefusal(verdict!) && tells && !inGrace) breach('answered what the server refuses');
      if (!isRefusal(verdict!) && !read.oddity && read.from !== 'exact') breach("not the server's status");
    }
  }
  // The server's yes may have reached the hub though the caller's connection broke.
  if (status === BROKEN && verdict && !isRefusal(verdict)) judge.answered(caller, read.verb, read, verdict);
  else if (isLive && !remembered) judge.answered(caller, read.verb, read, status);
  counts.add(`${state} ${tells ? 'answered' : isRefusal(status) ? 'refused' : 'failed'}`);
  if (!tells) return status;

  if (stream) watches.push(new OpenWatch(caller, read, how, seen, stream));
  else if (status === 404) judge.checkAbsence(caller, read, how, read.name!);
  else if (version) judge.checkList(caller, read, how, items, version);
  else for (const item of items) judge.checkItem(caller, read, how, item);
  if (version) listed.set(`${caller.principal} ${read.resource}`, version);
  if (watches.length > OPEN_WATCHES) closeWatch();
  return status;
}

/** A watch stays open while other steps are taken, and its events are judged between them. */
class OpenWatch {
  readonly watch: Watch;
  readonly openedOffline = link.state === 'offline';
  /** Set while the server refuses this watch, which it has never seen: the last version that the cache can have had. */
  barred?: { after: number; changes?: number };
  private readonly step = judge.step;
  /** The objects so far, until a streaming list is whole. */
  private initial?: Map<string, Item>;
  /** Where it is known: the version up to which the watch has told everything. */
  private position?: number;

  constructor(
    readonly caller: Caller,
    readonly read: Read,
    private readonly how: string,
    seen: number,
    response: IncomingMessage,
  ) {
    // The queue of events reads a line at a time, which indented JSON is not.
    if (read.oddity === 'indented') response.destroy();
    this.watch = new Watch(response);
    if (read.from === 'seen') this.position = seen;
    if (read.from === 'streaming') this.initial = new Map();
  }

  take(event: SeenEvent) {
    const { caller, read, how, step, barred } = this;
    const { type, bytes } = event;
    if (type === 'ERROR') return;
    const isTable = event.object?.kind === 'Table';
    const item = isTable ? decodeObject(plain(read, Buffer.from(JSON.stringify(event.object)))) : decodeEvent(event);
    const { name, version } = item;
    const who = whoIs(caller);
    judge.log(`${caller.label} watch of step ${step - 1}: ${type} ${name ?? ''}@${version}`, who, read.resource);
    if (type === 'BOOKMARK') {
      if (this.initial && bytes.includes('initial-events-end')) {
        judge.checkList(caller, read, `${how}, streaming`, [...this.initial.values()], version, step);
        this.initial = undefined;
        this.position = version;
      }
      return this.advance(version, version + 1);
    }
    counts.add('events');
    if (barred && version > barred.after && barred.changes === caller.account?.changes) {
      judge.breach(
        'a watch from the outage goes on though the server refuses it',
        caller,
        read,
        `got ${name}@${version}`,
      );
    }
    if (type === 'DELETED') {
      this.initial?.delete(name);
      judge.learn(caller, read.resource, name, 'absence', (state) => state.version === version);
    } else {
      this.initial?.set(name, item);
      // A watch from a version asks for the past since then.
      judge.checkItem(caller, read, how, item, this.position === undefined ? step : 0);
    }
    if (version <= this.position!) judge.breach(`a repeated event, ${how}`, caller, read, `got ${name}@${version}`);
    this.advance(version, version);
  }

  /** No change that the watch selects may lie between its position and `before`. */
  private advance(version: number, before: number) {
    const { caller, read, position } = this;
    if (position === undefined) return;
    for (const name of history.names(read.resource)) {
      const missed = history
        .states(read.resource, name)
        .filter((state, at, all) => selects(read, state.object) || selects(read, all[at - 1]?.object))
        .find((state) => state.version > position && state.version < before);
      if (missed) judge.breach(`a missed event, ${this.how}`, caller, read, `got no ${name}@${missed.version}`);
    }
    this.position = Math.max(position, version);
  }
}

let watches: OpenWatch[] = [];

/** Returns how many watches are still open. */
export function takeEvents() {
  for (const one of watches) for (const event of one.watch.events.splice(0)) one.take(event);
  watches = watches.filter(({ watch }) => watch.open);
  return watches.length;
}

export function closeWatch() {
  takeEvents();
  watches.shift()?.watch.close();
}

/** Before the link returns: a watch that the cache began may go on only if the server allows it. */
export async function barRefusedWatches(cutAt: number) {
  for (const one of watches.filter(({ openedOffline, barred }) => openedOffline && !barred)) {
    const { account } = one.caller;
    if (performance.now() < (account?.graceUntil ?? 0) && isShared(one.read.resource)) continue;
    if (isRefusal(await verdictOn(one.caller, one.read))) one.barred = { after: cutAt, changes: account?.changes };
  }
}
