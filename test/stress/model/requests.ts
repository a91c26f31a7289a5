// Random requests, and what each means.
import { protobuf, type RequestOptions, times } from '../../support/index.ts';
import { dice } from '../scenario.ts';
import { collection, type Resource } from './history.ts';

let random = dice('model');
/** How many choices are made while the link returns depends on timing. Those of the next round must not. */
export function beginRound(round: number) {
  random = dice(`model ${round}`);
}
export const below = (bound: number) => random.below(bound);
export const pick = <T>(choices: readonly T[]) => random.pick(choices);
export const chance = (oneIn: number) => below(oneIn) === 0;

/** Namespaces are called `a-…` and `b-…`, and their objects `a0`, `a1`, … */
export const namesIn = (namespace: string) => times(3, (index) => `${namespace[0]}${index}`);

/** What RBAC judges, besides the verb. A missing part stands for all. */
export interface Scope {
  resource: Resource;
  namespace?: string;
  name?: string;
  subresource?: string;
}

const labelSelectors = {
  '': () => true,
  'tier=front': (tier: string) => tier === 'front',
  'tier!=front': (tier: string) => tier !== 'front',
  'tier in (front,back)': (tier: string) => tier !== 'side',
};

const as = (type: string, kind: string) => `${type};as=${kind};g=meta.k8s.io;v=v1`;
const encodings = {
  json: () => 'application/json',
  protobuf: () => protobuf,
  either: () => `${protobuf},application/json`,
  yaml: () => 'application/yaml',
  table: () => as('application/json', 'Table'),
  metadata: (list: boolean) => as('application/json', `PartialObjectMetadata${list ? 'List' : ''}`),
  'protobuf metadata': (list: boolean) => as(protobuf, `PartialObjectMetadata${list ? 'List' : ''}`),
};
export type Encoding = keyof typeof encodings;
export const accept = (encoding: Encoding, list = false) => encodings[encoding](list);
export const anyEncoding = () =>
  pick<Encoding>(chance(3) ? (Object.keys(encodings) as Encoding[]) : ['json', 'json', 'protobuf']);

export const cachedAgents = ['kubelet/v1.34.3', 'coredns', 'Kube-Proxy/v1.34.3'];
export const anyAgent = () => pick(chance(4) ? ['undici', 'kubectl/v1.34.3'] : cachedAgents);

/** Each may make the server, the hub or the way between them fail the request. The first three are likeliest. */
export const oddities: Record<string, Pick<RequestOptions, 'headers' | 'body'> & { query?: string }> = {
  '90 headers': { headers: Object.fromEntries(times(90, (index) => [`x-odd-${index}`, 'x'.repeat(700)])) },
  '1,500 headers': { headers: Object.fromEntries(times(1500, (index) => [`x-${index}`, 'x'])) },
  'a huge header': { headers: { cookie: '~'.repeat(62_000) } },
  'a header in Latin-1': { headers: { 'x-odd': 'caf\xe9\t\xff' } },
  'a doubled header': { headers: { 'content-language': ['en', 'de'], 'if-match': ['a', 'b'], etag: ['a', 'b'] } },
  'headers of one hop': { headers: { te: 'gzip', 'http2-settings': 'AA', 'proxy-connection': 'close' } },
  Expect: { headers: { expect: '100-continue' }, body: '{}' },
  'a range': { headers: { range: 'bytes=0-9', 'if-none-match': '*' } },
  'a body': { body: '{"kind":' },
  'a large body': { body: 'x'.repeat(300_000) },
  'no time': { query: 'timeout=1ns' },
  'a long query': { query: `timeout=${'0'.repeat(60_000)}30s` },
  indented: { query: 'pretty=true' },
};

export interface Read extends Scope {
  verb: 'get' | 'list' | 'watch';
  agent: string;
  encoding: Encoding;
  labels: keyof typeof labelSelectors;
  /** Of a list or watch: `seen` is the version of the caller's last list of the resource, and `exact` that very list. */
  from?: 'any' | 'seen' | 'exact' | 'streaming';
  limit?: number;
  /** A parameter that the server ignores and the hub cannot know. */
  unknown?: string;
  oddity?: string;
}

export function anyRead({ resource, namespace }: Scope & { namespace: string }): Read {
  const verb = pick(['get', 'list', 'list', 'watch'] as const);
  const read: Read = { verb, resource, namespace, agent: anyAgent(), encoding: anyEncoding(), labels: '' };
  if (verb === 'get') {
    const subresource = ['pods', 'services'].includes(resource) && chance(4) ? 'status' : undefined;
    return { ...read, name: pick(namesIn(namespace)), subresource, from: chance(5) ? 'any' : undefined };
  }
  if (chance(3)) read.labels = pick(Object.keys(labelSelectors) as Read['labels'][]);
  if (chance(6)) read.name = pick(namesIn(namespace));
  else if (chance(resource === 'pods' ? 2 : 5)) read.namespace = undefined;
  if (verb === 'watch') return asWatch(read, pick([undefined, 'any', 'seen', 'seen', 'streaming'] as const));
  const from = pick([undefined, undefined, undefined, 'any', 'any', 'any', 'seen', 'exact'] as const);
  return { ...read, from, limit: chance(4) ? pick([1, 2, 500]) : undefined };
}

export function asWatch(read: Read, from: Read['from']): Read {
  const encoding = read.encoding === 'yaml' ? 'json' : read.encoding;
  return { ...read, verb: 'watch', from, encoding, limit: undefined, subresource: undefined };
}

/** A read that the view of an earlier one might answer. */
export function vary(read: Read, namespaces: string[]): Read {
  const namespace = read.namespace ?? pick(namespaces);
  const name = read.name ?? pick(namesIn(namespace));
  return pick<Read>([
    { ...read, agent: anyAgent() },
    { ...read, encoding: read.verb === 'watch' ? 'metadata' : anyEncoding() },
    { ...read, verb: 'get', namespace, name, labels: '', from: undefined, limit: undefined },
    { ...read, verb: 'list', namespace, labels: 'tier=front', from: 'any', subresource: undefined },
    { ...asWatch(read, pick(['any', 'seen', 'streaming'] as const)), agent: anyAgent() },
  ]);
}

/** Sometimes with something odd about it. */
export function perhapsOdd(read: Read, oneIn: number): Read {
  if (!chance(oneIn)) return read;
  if (chance(5)) return { ...read, unknown: pick(['shardSelector=shardRange(object.metadata.uid)', 'novel=1']) };
  return { ...read, oddity: pick(Object.keys(oddities).slice(0, chance(3) ? 3 : undefined)) };
}

export function selects({ namespace, name, labels }: Read, object: any) {
  if (!object) return false;
  const { metadata } = object;
  return within(metadata, { namespace, name }) && labelSelectors[labels](metadata.labels.tier);
}

export function within(inner: Partial<Scope>, outer: Partial<Scope>) {
  return (['namespace', 'name'] as const).every((part) => !outer[part] || outer[part] === inner[part]);
}

export function pathOfScope({ resource, namespace, name, subresource }: Scope) {
  return [collection(resource, namespace), name, subresource].filter(Boolean).join('/');
}

/**
 * `run` is every object's label and the node's name, which keep other tests' objects out of a read across namespaces.
 * `next` is a continue token.
 */
export function pathOfRead(read: Read, { run, seen, next }: { run: string; seen: number; next?: string }) {
  const { verb, resource, namespace, name, from = 'latest' } = read;
  const byNode = !namespace && resource === 'pods';
  const versions = {
    latest: {},
    any: { resourceVersion: 0 },
    seen: { resourceVersion: seen, resourceVersionMatch: verb === 'list' && 'NotOlderThan' },
    exact: { resourceVersion: seen, resourceVersionMatch: 'Exact' },
    streaming: { sendInitialEvents: true, resourceVersionMatch: 'NotOlderThan' },
  };
  const query = Object.entries({
    labelSelector: [!namespace && !byNode && `run=${run}`, read.labels].filter(Boolean).join(),
    fieldSelector: byNode ? `spec.nodeName=${run}` : verb !== 'get' && name && `metadata.name=${name}`,
    limit: read.limit,
    ...(next ? { continue: next } : versions[from]),
    ...(verb === 'watch' && { watch: true, allowWatchBookmarks: true }),
  })
    .filter(([, value]) => value || value === 0)
    .map(([key, value]) => `${key}=${encodeURIComponent(value!)}`)
    .concat(read.unknown ?? [], oddities[read.oddity!]?.query ?? []);
  const path = verb === 'get' ? pathOfScope(read) : collection(resource, namespace);
  return query.length > 0 ? `${path}?${query.join('&')}` : path;
}
