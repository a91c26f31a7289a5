import { backOff } from '../base/back-off.ts';
import type { Link } from '../kube/handler.ts';
import { NO_ANSWER } from './delivery.ts';
import type { QueueEntry, WriteQueue } from './queue.ts';

export const LOSSES = ['full', 'disk', 'refused', 'unauthorized'] as const;
export type Loss = (typeof LOSSES)[number];

export interface ReplayerOptions {
  readonly queue: WriteQueue;
  readonly link: Link;
  /** One attempt. Resolves to its status, and never rejects. */
  deliver(entry: QueueEntry, signal: AbortSignal): Promise<number>;
  /** Called once for each entry, as it leaves the queue. `status` is the server's last word on it. */
  settled(entry: QueueEntry, status: number, loss: Loss | undefined): void;
}

const SEND_TIMEOUT_MS = 60_000;
/** A delivery that takes longer, as one does that waits for a dead webhook, goes on beside the next ones. */
const SLOW_MS = 2000;
const PAUSES = { firstMs: 1000, longestMs: 30_000 };
/** About a quarter of an hour of the server's refusals. Time offline does not count. */
const MAX_FAILURES = 36;

/** One author's writes in one namespace, which a webhook tends to fail together. */
interface Group {
  sending?: AbortController;
  /** The retries that have failed here since the server last accepted a write. */
  failures: number;
  /** While it runs, no write that has failed here is tried again. */
  pause?: NodeJS.Timeout;
}

/**
 * Empties the queue, oldest first. A write that the server fails holds up only the later writes of that same object,
 * and an author that has to wait holds up nobody else.
 */
export class Replayer {
  readonly #options: ReplayerOptions;
  /** The authors, and the groups, from which nothing is sent for now. */
  readonly #paused = new Map<string, { timer: NodeJS.Timeout; status: number }>();
  readonly #groups = new Map<string, Group>();
  /** How often the server has failed each entry, and how often it has turned its author away. */
  readonly #failures = new WeakMap<QueueEntry, number>();
  readonly #refusals = new WeakMap<QueueEntry, number>();
  readonly #stopListening: () => void;
  #running = false;
  #closed = false;

  constructor(options: ReplayerOptions) {
    this.#options = options;
    this.#stopListening = options.link.onChange(() => {
      for (const [key, { sending }] of this.#groups) if (!sending) this.#groups.delete(key);
      for (const key of this.#paused.keys()) this.resume(key);
      this.wake();
    });
    // Not before its owner has been made.
    setImmediate(() => this.wake());
  }

  /** Some author's writes wait for its next token. */
  get lacksCredential(): boolean {
    return [...this.#paused.values()].some(({ status }) => status === 401);
  }

  wake(): void {
    if (!this.#running) void this.#run();
  }

  /** Ends the pause of an author or a group. */
  resume(key: string): void {
    clearTimeout(this.#paused.get(key)?.timer);
    this.#paused.delete(key);
    this.wake();
  }

  close(): void {
    this.#closed = true;
    this.#stopListening();
    for (const { sending } of this.#groups.values()) sending?.abort();
  }

  async #run(): Promise<void> {
    this.#running = true;
    for (let entry = this.#nextEntry(); entry; entry = this.#nextEntry()) {
      const attempt = this.#attempt(entry);
      await new Promise((moveOn) => {
        const timer = setTimeout(moveOn, SLOW_MS).unref();
        void attempt.then(moveOn).then(() => clearTimeout(timer));
      });
    }
    this.#running = false;
  }

  /** Of the entries that may go now, the oldest among those that have failed least. */
  #nextEntry(): QueueEntry | undefined {
    if (this.#closed || !this.#options.link.online) return undefined;
    const earlier = new Set<string>();
    let next: QueueEntry | undefined;
    for (const entry of this.#options.queue.entries()) {
      const event = `${entry.owner} ${entry.letter.event}`;
      const key = groupOf(entry);
      const group = this.#groups.get(key);
      const waits = earlier.has(event) || this.#paused.has(entry.owner) || this.#paused.has(key) || group?.sending;
      earlier.add(event);
      if (waits) continue;
      const failures = this.#failuresOf(entry);
      if (failures === 0) return entry;
      if (!group?.pause && (!next || failures < this.#failuresOf(next))) next = entry;
    }
    return next;
  }

  #failuresOf(entry: QueueEntry): number {
    return this.#failures.get(entry) ?? 0;
  }

  async #attempt(entry: QueueEntry): Promise<void> {
    const key = groupOf(entry);
    const group = this.#groups.get(key) ?? { failures: 0 };
    const sending = new AbortController();
    const timer = setTimeout(() => sending.abort(), SEND_TIMEOUT_MS);
    group.sending = sending;
    this.#groups.set(key, group);
    const status = await this.#options.deliver(entry, sending.signal);
    clearTimeout(timer);
    group.sending = undefined;
    if (this.#closed) return;
    this.#judge(entry, group, status);
    if (![...this.#options.queue.entries()].some((other) => groupOf(other) === key)) this.#groups.delete(key);
    this.wake();
  }

  #judge(entry: QueueEntry, group: Group, status: number): void {
    if (status >= 200 && status < 300) {
      group.failures = 0;
      this.#settle(entry, status, undefined);
    } else if (status === 408 || status === 409 || status >= 500) {
      this.#retryEntry(entry, group, status);
    } else if ([NO_ANSWER, 401, 429].includes(status)) {
      // A 401 may pass too: the author's token has expired, and its next one is yet to be seen.
      this.#pause(entry, status);
    } else {
      this.#settle(entry, status, 'refused');
    }
  }

  #retryEntry(entry: QueueEntry, group: Group, status: number): void {
    if (this.#failures.has(entry)) group.failures++;
    this.#failures.set(entry, this.#failuresOf(entry) + 1);
    const failures = Math.max(this.#failuresOf(entry), group.failures);
    if (failures >= MAX_FAILURES) {
      this.#settle(entry, status, 'refused');
      return;
    }
    group.pause ??= setTimeout(
      () => {
        group.pause = undefined;
        this.wake();
      },
      backOff(PAUSES, failures),
    ).unref();
  }

  #pause(entry: QueueEntry, status: number): void {
    const { owner } = entry;
    const refusals = (this.#refusals.get(entry) ?? 0) + (status === NO_ANSWER ? 0 : 1);
    this.#refusals.set(entry, refusals);
    if (refusals < MAX_FAILURES) {
      // The server may limit the rate of Events by namespace.
      const key = status === 429 ? groupOf(entry) : owner;
      clearTimeout(this.#paused.get(key)?.timer);
      this.#paused.set(key, {
        timer: setTimeout(() => this.resume(key), backOff(PAUSES, refusals || 1)).unref(),
        status,
      });
    } else if (status === 401) {
      const orphans = [...this.#options.queue.entries()].filter((other) => other.owner === owner);
      for (const orphan of orphans) this.#settle(orphan, status, 'unauthorized');
    } else {
      this.#settle(entry, status, 'refused');
    }
  }

  #settle(entry: QueueEntry, status: number, loss: Loss | undefined): void {
    this.#options.queue.remove(entry);
    this.#options.settled(entry, status, loss);
  }
}

function groupOf({ owner, letter: { event } }: QueueEntry): string {
  return `${owner} ${event.slice(0, event.lastIndexOf('/'))}`;
}
