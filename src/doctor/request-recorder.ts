import { readFileSync } from 'node:fs';
import { uptime } from 'node:os';
import { LRUCache } from 'lru-cache';
import type { Clock } from '../base/clock.ts';
import { createdBy } from '../cache/views/view-key.ts';
import { type ApiRequest, header, type Stage } from '../kube/handler.ts';
import { pathOf, qualifiedName, splitUrl, withQuery } from '../kube/request.ts';

const MAX_CLIENTS = 256;
const MAX_REQUESTS = 64;
/** A client that reads one object after another must not push out what it asked at its start. */
const MAX_OF_A_KIND = 8;
const MAX_REQUEST_CHARS = 2048;
const MAX_CLIENT_CHARS = 16 << 10;
const MAX_TOKEN_CHARS = 1 << 20;
const NODE = 'node';
/** These say where a client has got to. After a reboot it starts from nothing. */
const POSITION = Object.fromEntries(
  [
    ...['watch', 'resourceVersion', 'resourceVersionMatch', 'sendInitialEvents', 'allowWatchBookmarks'],
    ...['timeout', 'timeoutSeconds', 'limit', 'continue'],
  ].map((name) => [name, undefined]),
);

/** One distinct request. A watch is kept as the list of the same objects, and a write without its body. */
export interface RecordedRequest {
  readonly agent: string;
  readonly method: string;
  readonly url: string;
  readonly accept: string;
  /** The name of the object that it creates. */
  readonly creates?: string;
  /** `list pods`, `get /version` */
  readonly kind: string;
  /** When it was last asked, in seconds since the boot: the date can jump on a machine with no clock battery. */
  at: number;
}

/** Whose token it is, by the claims of one that the server has accepted. */
export interface TokenHolder {
  readonly user: string;
  readonly pod?: { readonly namespace: string; readonly uid: string; readonly account: string };
}

export interface RecordedClient {
  readonly boot: string;
  /** Absent for the node. */
  readonly holder?: TokenHolder;
  readonly questions: Record<string, RecordedRequest>;
  /** It has asked more than is kept. */
  overflowed?: boolean;
}

/**
 * Remembers what each client has asked since the boot, for doctor to rehearse. The node's and the pods' requests are
 * saved, because nobody asks its start-up requests again when the hub restarts. Tokens are not.
 */
export class RequestRecorder {
  readonly #boot = readFileSync('/proc/sys/kernel/random/boot_id', 'utf8').trim();
  readonly #clock: Clock;
  /** The seconds since the boot at the clock's zero. */
  readonly #startedAt: number;
  readonly #saved: Map<string, RecordedClient>;
  /** Apart from the others, so that they cannot crowd it out. */
  #node: RecordedClient = { boot: this.#boot, questions: {} };
  readonly #others = new LRUCache<string, RecordedClient>({
    max: MAX_CLIENTS,
    dispose: (_, id): void => void this.#saved.delete(id),
  });
  /** The ID of the client, by `Authorization` header. */
  readonly #tokens = new LRUCache<string, string>({
    max: 2 * MAX_CLIENTS,
    maxSize: MAX_TOKEN_CHARS,
    sizeCalculation: (_, authorization): number => authorization.length,
  });

  constructor(saved: Map<string, RecordedClient>, clock: Clock) {
    this.#clock = clock;
    this.#startedAt = uptime() - clock.now() / 1000;
    this.#saved = saved;
    for (const [id, client] of saved) {
      if (client.boot !== this.#boot) saved.delete(id);
      else if (id === NODE) this.#node = client;
      else this.#others.set(id, client);
    }
  }

  readonly stage: Stage = (next) => (request) => {
    const answer = next(request);
    if (matters(request)) {
      answer.then(
        ({ status }) => this.#note(request, status),
        () => this.#note(request, 503),
      );
    }
    return answer;
  };

  /** Each with the last token that it used, if that was since the hub started. */
  all(): { client: RecordedClient; authorization?: string }[] {
    const tokens = new Map(Array.from(this.#tokens.rentries(), ([token, id]) => [id, token]));
    const others = Array.from(this.#others.entries(), ([id, client]) => ({ client, authorization: tokens.get(id) }));
    return [{ client: this.#node }, ...others];
  }

  /** Saves when each request was last asked, which is not worth a write each time. */
  close(): void {
    for (const [id, client] of [...this.#saved]) this.#saved.set(id, client);
  }

  #note(request: ApiRequest, status: number): void {
    const { caller, verb } = request;
    // A pod can tell a 404 from a 503, and some wait for ever on the second. kubelet copes with both.
    const answered =
      status < 300 || (status === 404 && caller.kind === 'token') || (status === 409 && verb === 'create');
    if (!answered && status !== 503) return;
    const id = caller.kind === 'token' ? this.#identify(caller.authorization, status < 300) : NODE;
    const client = id === NODE ? this.#node : id && this.#others.get(id);
    if (!id || !client) return;
    const creates = verb === 'create' && !request.target?.name ? createdBy(request)?.name : undefined;
    const key = keyOf(request) + (creates ? ` ${creates}` : '');
    const at = this.#startedAt + this.#clock.now() / 1000;
    const known = client.questions[key];
    if (known) known.at = at;
    else if (add(client, key, request, { at, creates }) && (id === NODE || client.holder?.pod))
      this.#saved.set(id, client);
  }

  #identify(authorization: string, accepted: boolean): string | undefined {
    const known = this.#tokens.get(authorization);
    if ((known && this.#others.has(known)) || !accepted) return known;
    const holder = holderOf(authorization);
    const id = holder.pod ? `pod ${holder.pod.uid}` : `user ${holder.user}`;
    this.#tokens.set(authorization, id);
    if (!this.#others.has(id)) this.#others.set(id, { boot: this.#boot, holder, questions: {} });
    return id;
  }
}

function matters({ caller, agent, method, target, impersonating, rehearsal }: ApiRequest): boolean {
  if (caller.kind === 'anonymous' || impersonating || rehearsal || target?.resource === 'events') return false;
  if (caller.kind === 'token') return method !== 'HEAD' && method !== 'OPTIONS';
  // kubelet does without its writes and its lease. What it reads by name follows from the pods that it has now.
  if (agent !== 'kubelet' || method !== 'GET' || target?.namespace) return false;
  return target?.resource === 'nodes' || (!target?.name && target?.resource !== 'certificatesigningrequests');
}

/** It is made for every request, so it parses nothing. */
function keyOf({ agent, method, url, headers, options }: ApiRequest): string {
  const { labelSelector, fieldSelector } = options;
  return `${method} ${splitUrl(url)[0]} ${labelSelector} ${fieldSelector} ${agent} ${header(headers, 'accept')}`;
}

/** Returns whether the client has grown. One that is full only swaps, so no client causes more than a few writes. */
function add(
  client: RecordedClient,
  key: string,
  request: ApiRequest,
  more: Pick<RecordedRequest, 'at' | 'creates'>,
): boolean {
  const { agent, method, verb, target, headers } = request;
  const resource = target && [qualifiedName(target), target.subresource].filter(Boolean).join('/');
  const kind = `${verb !== 'watch' ? verb : target?.name ? 'get' : 'list'} ${resource ?? splitUrl(request.url)[0]}`;
  const kept = Object.entries(client.questions);
  const alike = kept.filter(([, recorded]) => recorded.kind === kind && recorded.agent === agent);
  const replaced = alike.length >= MAX_OF_A_KIND ? alike.reduce((a, b) => (b[1].at < a[1].at ? b : a))[0] : undefined;
  const rest = kept.filter(([other]) => other !== replaced);
  const chars = rest.reduce((sum, [other, { url }]) => sum + other.length + url.length, 0);
  const size = key.length + request.url.length;
  if (rest.length >= MAX_REQUESTS || size > MAX_REQUEST_CHARS || chars + size > MAX_CLIENT_CHARS) {
    client.overflowed = true;
    return false;
  }
  if (replaced) delete client.questions[replaced];
  client.questions[key] = { agent, method, url: urlOf(request), accept: header(headers, 'accept'), kind, ...more };
  return !replaced;
}

function urlOf(request: ApiRequest): string {
  const { method, verb, target, url } = request;
  // The query of an exec is a command line, and what follows `proxy` is another server's business.
  if (method !== 'GET' || target?.subresource) return splitUrl(url)[0];
  const [path, query] = splitUrl(withQuery(request, POSITION).url);
  return (verb === 'watch' && target ? pathOf(target) : path) + (query && `?${query}`);
}

function holderOf(authorization: string): TokenHolder {
  const text = (claim: unknown): string => String(claim).slice(0, 253);
  try {
    const claims = JSON.parse(Buffer.from(authorization.split('.')[1] ?? '', 'base64url').toString());
    const { namespace, pod, serviceaccount } = claims['kubernetes.io'] ?? {};
    const bound = pod && { namespace: text(namespace), uid: text(pod.uid), account: text(serviceaccount.name) };
    return { user: text(claims.sub), pod: bound };
  } catch {
    return { user: 'a token that names nobody' };
  }
}
