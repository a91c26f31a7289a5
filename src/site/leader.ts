import { once } from 'node:events';
import { pipeline } from 'node:stream/promises';
import { createGzip } from 'node:zlib';
import { LRUCache } from 'lru-cache';
import { groupsOf } from '../auth/principal.ts';
import type { Clock } from '../base/clock.ts';
import { Notifier, until } from '../base/notifier.ts';
import type { Sharing } from '../cache/shared/sharing.ts';
import { type ApiResponse, type Handler, header, type Link } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import { reviewAccess } from '../kube/permission.ts';
import { pathOf, qualifiedName, type Resource, withQuery } from '../kube/request.ts';
import { isForbidden } from '../kube/status.ts';
import { WatchBody } from '../wire/watch.ts';
import { encodeEvent, frame } from './frames.ts';
import { decline, type SiteRequest } from './port.ts';

/** Says whether the leader can reach the server as it answers. */
export const LINK_HEADER = 'outpost-link';
/** How long a verdict is used without asking the server again. */
const VERDICT_MS = 10_000;
/** A follower that has lost its permission is served until its watch ends, as it would be by the server. */
const LONGEST_WATCH_SECONDS = 600;
/** A follower asks with each watch. One that has not for this long gets nothing in an outage. */
const FORGET_VERDICT_MS = 15 * 60_000;
const MAX_VERDICTS = 4096;
/** Each takes a compressor's memory. */
const LISTS_AT_ONCE = 4;
const LIST_TIMEOUT_MS = 120_000;

export interface LeaderParts {
  readonly shared: Pick<Sharing, 'shares' | 'serveFollower'>;
  readonly server: Handler;
  readonly link: Link;
  readonly clock: Clock;
}

/** No follower is sent these, whatever is shared within the node. */
export function staysOnNode({ group, resource }: Resource): boolean {
  return group === '' && resource === 'secrets';
}

/** Serves this hub's shared views to other nodes, unfiltered and with the server's resourceVersions. */
export class Leader {
  /** The open watches of each follower. */
  readonly followers = new Map<string, number>();
  sentBytes = 0;
  readonly #parts: LeaderParts;
  readonly #verdicts = new LRUCache<string, { readonly allowed: Promise<boolean>; readonly at: number }>({
    max: MAX_VERDICTS,
  });
  readonly #listEnded = new Notifier();
  #lists = 0;

  constructor(parts: LeaderParts) {
    this.#parts = parts;
  }

  /** Resolves to why the node may not have what it asks for, if that is so. */
  async serve(asked: SiteRequest): Promise<string | undefined> {
    const { node, path, accept, signal } = asked;
    const { verb, query, options } = ownRequest('GET', path, { signal });
    const { group, version, resource } = query;
    const known = (verb === 'list' || verb === 'watch') && resource !== '' && !staysOnNode(query);
    const { shared, link } = this.#parts;
    // The server is asked only about what is shared, so made-up names cost neither the uplink nor other verdicts.
    if (known && !shared.shares(query)) return void decline(asked, 503, 'the leader does not share it');
    const allowed = known && (await this.#mayRead(node, { group, version, resource }).catch(() => undefined));
    if (allowed === false) {
      const why = `${node} may not list and watch ${qualifiedName(query).slice(0, 100)} here`;
      decline(asked, 403, why);
      return why;
    }
    if (!allowed) return void decline(asked, 503, 'the leader cannot ask the API server whether this node may read it');
    // Only whole resources are served, so nothing else of the path counts.
    const whole = ownRequest('GET', pathOf({ group, version, resource }), { signal, headers: { accept } });
    const { resourceVersion, timeoutSeconds } = options;
    const watch = {
      watch: 'true',
      allowWatchBookmarks: 'true',
      resourceVersion,
      timeoutSeconds: String(Math.min(timeoutSeconds || LONGEST_WATCH_SECONDS, LONGEST_WATCH_SECONDS)),
    };
    const response = await shared.serveFollower(withQuery(whole, verb === 'watch' ? watch : { resourceVersion: '0' }));
    // A 410 offers a list, which a leader gives only while it can show that to be current.
    if (response === 'too old')
      decline(asked, link.online ? 410 : 503, "the leader's history does not reach that far back");
    else if (!response) decline(asked, 503, "the leader's own view is not in step with the API server");
    else if (response.body instanceof WatchBody) await this.#watch(asked, response.body);
    else await this.#list(asked, response);
    return undefined;
  }

  /** The server decides. While it cannot be asked, its last verdict stands. */
  #mayRead(node: string, resource: Resource): Promise<boolean> {
    const { server, clock } = this.#parts;
    const key = `${node} ${qualifiedName(resource)}`;
    const last = this.#verdicts.get(key);
    const age = clock.now() - (last?.at ?? Number.NEGATIVE_INFINITY);
    if (last && age < VERDICT_MS) return last.allowed;
    const user = `system:node:${node}`;
    const groups = ['system:nodes', ...groupsOf(user)];
    const reviews = ['list', 'watch'].map((verb) =>
      reviewAccess(server, { user, groups, resourceAttributes: { verb, ...resource } }),
    );
    const allowed = Promise.all(reviews).then(
      (verdicts) => verdicts.every(Boolean),
      (error) => (last && age < FORGET_VERDICT_MS && !isForbidden(error) ? last.allowed : Promise.reject(error)),
    );
    this.#verdicts.set(key, { allowed, at: clock.now() });
    allowed.catch(() => this.#verdicts.delete(key));
    return allowed;
  }

  async #list({ stream, signal }: SiteRequest, { headers, body }: ApiResponse): Promise<void> {
    while (this.#lists >= LISTS_AT_ONCE) {
      await until(() => this.#lists < LISTS_AT_ONCE, this.#listEnded, LIST_TIMEOUT_MS, signal);
      signal.throwIfAborted();
    }
    this.#lists++;
    try {
      stream.respond({ ':status': 200, 'content-type': header(headers, 'content-type'), 'content-encoding': 'gzip' });
      const gzip = createGzip().on('data', (chunk: Buffer) => (this.sentBytes += chunk.length));
      const chunks = Buffer.isBuffer(body) ? [body] : body;
      await pipeline(chunks, gzip, stream, { signal: AbortSignal.timeout(LIST_TIMEOUT_MS) });
    } finally {
      this.#lists--;
      this.#listEnded.notify();
    }
  }

  /** It stays open through an outage. A follower that does not read falls out of the view's history, which ends it. */
  async #watch({ node, stream, signal }: SiteRequest, { events }: WatchBody): Promise<void> {
    const { link } = this.#parts;
    const state = (): 'online' | 'offline' => (link.online ? 'online' : 'offline');
    stream.respond({ ':status': 200, [LINK_HEADER]: state() });
    const stop = link.onChange(() => stream.writable && stream.write(frame(state())));
    this.followers.set(node, (this.followers.get(node) ?? 0) + 1);
    try {
      for await (const batch of events) {
        // The server may still have the history that this view has lost, so the follower is not told to list again.
        const error = batch.findIndex(({ type }) => type === 'ERROR');
        const frames = (error < 0 ? batch : batch.slice(0, error)).map(encodeEvent);
        const bytes = frames.length === 1 ? (frames[0] as Buffer) : Buffer.concat(frames);
        this.sentBytes += bytes.length;
        if (!stream.write(bytes)) await once(stream, 'drain', { signal });
        if (error >= 0) break;
      }
      stream.end();
    } finally {
      stop();
      const left = (this.followers.get(node) ?? 0) - 1;
      if (left > 0) this.followers.set(node, left);
      else this.followers.delete(node);
    }
  }
}
