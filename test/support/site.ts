import { SYSTEM_CLOCK as clock } from '../../src/base/clock.ts';
import { Notifier } from '../../src/base/notifier.ts';
import type { View } from '../../src/cache/views/view.ts';
import { WatchCache } from '../../src/cache/views/watch-cache.ts';
import { reflect } from '../../src/client/reflector.ts';
import type { Handler } from '../../src/kube/handler.ts';
import { storageKey } from '../../src/kube/query.ts';
import { pathOf, type Resource } from '../../src/kube/request.ts';
import { Follower } from '../../src/site/follower.ts';
import { Leaders } from '../../src/site/leaders.ts';
import { parseMember } from '../../src/site/members.ts';
import { dial } from '../../src/site/session.ts';
import { NodeTrust } from '../../src/site/trust.ts';
import { contentTypeOf, type Encoding } from '../../src/wire/encoding.ts';
import type { KeyPair } from './authority.ts';
import type { Cluster } from './cluster.ts';
import { type Hub, type HubOptions, prepareHub } from './hub.ts';
import { freePort } from './scratch.ts';

export const SERVICES = { group: '', version: 'v1', resource: 'services' };
export const SLICES = { group: 'discovery.k8s.io', version: 'v1', resource: 'endpointslices' };

/** A hub whose port for other hubs is on loopback, not yet started. */
export async function prepareSiteHub({ flags, ...options }: HubOptions = {}) {
  return prepareHub({ ...options, flags: { 'node-ip': '127.0.0.1', 'multiplexer-port': await freePort(), ...flags } });
}

/** As `--site-leaders` names it. `port` is for a relay in front of it. */
export const memberOf = (hub: Hub, port = hub.flags['multiplexer-port']) => `${hub.nodeName}/127.0.0.1:${port}`;

export const siteOf = async (hub: Hub) => (await hub.admin('/v1/status')).json().site;

/** The names of the leaders that serve this hub now. */
export async function leadersOf(hub: Hub): Promise<string[]> {
  return (await siteOf(hub))?.leaders.flatMap((it: any) => (it.resources.length > 0 ? it.name : [])) ?? [];
}

function trustOf(cluster: Cluster, pair: KeyPair) {
  return new NodeTrust({ cluster: { servers: [], ca: cluster.ca }, certificate: () => pair, serverTime: Date.now });
}

/** The status that a hub's port for other hubs gives the holder of this certificate. 0 where it is turned away. */
export async function askAsNode(hub: Hub, pair: KeyPair, path: string) {
  const signal = AbortSignal.timeout(60_000);
  const session = await dial(parseMember(memberOf(hub))!, trustOf(hub.cluster, pair), signal);
  const answer = await session.get(path, { accept: 'application/json' }, signal).catch(() => undefined);
  session.close();
  return answer?.status ?? 0;
}

/** The hub's own follower and reflector with no hub around them: for hundreds of nodes, or for a shorter wait. */
export class BareFollower {
  readonly leaders: Leaders;
  /** Its lists and watches that went to the server. */
  serverReads = 0;
  private readonly closing = new AbortController();
  private readonly server: Handler;

  constructor(cluster: Cluster, pair: KeyPair, leader: string) {
    this.leaders = new Leaders(trustOf(cluster, pair), { debug() {}, info() {}, warn() {}, error() {} });
    this.leaders.set([parseMember(leader)!]);
    const client = cluster.client(pair);
    this.server = async ({ url, headers, options, signal }) => {
      if (options.fieldSelector === '') this.serverReads++;
      const body = await client.open(url, { accept: String(headers.accept), signal });
      return { status: body.statusCode!, headers: body.headers, body };
    };
  }

  /** The view that it fills. Events replace its objects, and leave no history. */
  follow(resource: Resource, encoding: Encoding, behindCheckMs?: number) {
    const { leaders, server } = this;
    const { signal } = this.closing;
    const content = new WatchCache();
    const head: any = { resourceVersion: '' };
    const view = { head, state: { name: 'loaded', content } } as View;
    const link = Object.assign(new Notifier<[boolean]>(), { online: true });
    const parts = { leaders, link, clock, bytes: { received: 0, plain: 0 }, behindCheckMs };
    const follower = new Follower({ resource, encoding, server, signal, view: () => view }, parts);
    const what = { url: pathOf(resource), accept: contentTypeOf(encoding), signal, clock };
    void reflect((request) => follower.handle(request), what, {
      items(batch) {
        for (const object of batch) content.put(storageKey(object.meta), object);
      },
      listed({ type, resourceVersion }) {
        Object.assign(head, { resourceVersion, type: { ...type, kind: type.kind.replace(/List$/, '') } });
      },
      events(batch) {
        for (const { type, object } of batch) {
          if (type !== 'BOOKMARK') content.put(storageKey(object.meta), type === 'DELETED' ? undefined : object);
          head.resourceVersion = object.meta.resourceVersion;
        }
      },
      failed() {},
    });
    const has = ({ metadata }: any) =>
      content.get(storageKey(metadata))?.meta.resourceVersion === metadata.resourceVersion;
    return { follower, has };
  }

  close() {
    this.closing.abort();
    this.leaders.set([]);
  }
}
