import { LRUCache } from 'lru-cache';
import type { Clock } from '../base/clock.ts';
import { type QueuedWrite, queuedWriteOf, type Write } from '../journal/kind.ts';
import { events } from '../journal/kinds/events.ts';
import type { ApiRequest, ApiResponse, Handler, Stage } from '../kube/handler.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import { MAX_PODS } from '../pods/reported-status.ts';
import { objectIn } from '../wire/framing.ts';

/** kubelet patches right after it has read the pod. When it does not, it agrees with what it read. */
const PATCH_WITHIN_MS = 2000;
const MAX_PATCHES_BYTES = 2 << 20;
/** For the node's Events, and again for those of all pods. One of kubelet's takes about 0.7 KiB. */
const MAX_EVENTS_BYTES = 256 << 10;
const MAX_EVENT_BYTES = 8 << 10;

interface StatusPatch {
  readonly json: string;
  /** When kubelet first read the pod again. */
  readAt?: number;
}

/** An Event's create, and its last patch. */
type EventWrites = { readonly create?: QueuedWrite; readonly patch?: QueuedWrite };

/** Keeps in memory what somebody on site cannot ask the cluster: the statuses that it has missed, and recent Events. */
export class Witness {
  readonly #clock: Clock;
  /** By `NAMESPACE/NAME`. kubelet repeats each of them every 10 s, so a new process soon has them all. */
  readonly #patches = new LRUCache<string, StatusPatch>({
    max: MAX_PODS,
    maxSize: MAX_PATCHES_BYTES,
    sizeCalculation: ({ json }): number => json.length + 1,
  });
  readonly #events = { node: eventMemory(), pods: eventMemory() };

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  readonly stage: Stage = (next) => (request) => {
    const { verb, target, caller, agent, impersonating, rehearsal, body } = request;
    if (rehearsal || !target) return next(request);
    if (Buffer.isBuffer(body) && events.matches(request)) return this.#onEvent(request as Write, next);
    const isKubelet = caller.kind === 'node' && agent === 'kubelet' && !impersonating;
    if (!isKubelet || target.resource !== 'pods' || target.group !== '') return next(request);
    if (verb === 'patch' && target.subresource === 'status') return this.#onStatus(keyOf(target), request, next);
    const patch = verb === 'get' ? this.#patches.peek(keyOf(target)) : undefined;
    if (patch) patch.readAt ??= this.#clock.now();
    return next(request);
  };

  /** How kubelet's last report of this pod differs from what the cluster has, as a strategic merge patch. */
  missedReport(key: string): Pod | undefined {
    const { json, readAt = Infinity } = this.#patches.peek(key) ?? {};
    return json && this.#clock.now() - readAt < PATCH_WITHIN_MS ? JSON.parse(json) : undefined;
  }

  /** The writes of Events that the server or the outbox has accepted, oldest first. */
  recentEvents(): QueuedWrite[] {
    const all = Object.values(this.#events).flatMap((memory) => [...memory.values()].reverse());
    return all.flatMap(({ create, patch }) => [create, patch].filter((write) => write !== undefined));
  }

  async #onStatus(key: string, request: ApiRequest, next: Handler): Promise<ApiResponse> {
    if (Buffer.isBuffer(request.body)) this.#patches.set(key, { json: request.body.toString() });
    const response = await next(request);
    if (response.status < 500) this.#patches.delete(key);
    return response;
  }

  async #onEvent(write: Write, next: Handler): Promise<ApiResponse> {
    const response = await next(write);
    const { verb, target, body, caller, options } = write;
    if (response.status >= 300 || options.dryRun || body.length > MAX_EVENT_BYTES) return response;
    // One that leaves its name to the server cannot be matched with its copy in the outbox, nor with its repeats.
    const name = target.name || objectIn(write, ({ meta }) => meta.name.toWellFormed());
    if (!name) return response;
    const kept = queuedWriteOf(write, body, name);
    const memory = this.#events[caller.kind === 'node' ? 'node' : 'pods'];
    memory.set(kept.event, verb === 'create' ? { create: kept } : { ...memory.peek(kept.event), patch: kept });
    return response;
  }
}

function eventMemory(): LRUCache<string, EventWrites> {
  return new LRUCache({ maxSize: MAX_EVENTS_BYTES, sizeCalculation: (writes) => JSON.stringify(writes).length });
}
