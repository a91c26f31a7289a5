import type { Caller, Handler, Link } from '../../kube/handler.ts';
import { ownRequest } from '../../kube/own-request.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { bufferResponse } from '../../wire/framing.ts';
import type { Letter } from './letter.ts';
import type { Entry, Outbox } from './outbox.ts';

export type Loss = 'full' | 'disk' | 'refused' | 'unauthorized';

export interface CourierOptions {
  readonly outbox: Outbox;
  readonly link: Link;
  readonly send: Handler;
  /** Called once for each entry, as it leaves the outbox. `status` is the server's last word on it. */
  settled(entry: Entry, status: number, loss: Loss | undefined): void;
}

const SEND_TIMEOUT_MS = 60_000;
const FIRST_PAUSE_MS = 500;
const LONGEST_PAUSE_MS = 30_000;
/** About a quarter of an hour of the server's refusals. Time offline does not count. */
const MAX_FAILURES = 36;
const NO_ANSWER = 0;

/** Empties the outbox, one Event at a time. An author whose Event has to wait holds up nobody else. */
export class Courier {
  readonly #options: CourierOptions;
  readonly #paused = new Map<string, { timer: NodeJS.Timeout; status: number }>();
  readonly #failures = new WeakMap<Entry, number>();
  readonly #stopListening: () => void;
  #sending: AbortController | undefined;
  #running = false;
  #closed = false;

  constructor(options: CourierOptions) {
    this.#options = options;
    this.#stopListening = options.link.onChange(() => {
      for (const owner of this.#paused.keys()) this.resume(owner);
      this.wake();
    });
    this.wake();
  }

  /** Some author's Events wait for its next token. */
  get lacksCredential(): boolean {
    return [...this.#paused.values()].some(({ status }) => status === 401);
  }

  wake(): void {
    if (!this.#running) void this.#run();
  }

  resume(owner: string): void {
    clearTimeout(this.#paused.get(owner)?.timer);
    this.#paused.delete(owner);
    this.wake();
  }

  close(): void {
    this.#closed = true;
    this.#stopListening();
    this.#sending?.abort();
  }

  async #run(): Promise<void> {
    this.#running = true;
    for (let entry = this.#nextEntry(); entry; entry = this.#nextEntry()) {
      const status = await this.#deliver(entry).catch(() => NO_ANSWER);
      if (!this.#closed) this.#judge(entry, status);
    }
    this.#running = false;
  }

  #nextEntry(): Entry | undefined {
    if (this.#closed || !this.#options.link.online) return undefined;
    for (const entry of this.#options.outbox.entries()) if (!this.#paused.has(entry.owner)) return entry;
    return undefined;
  }

  async #deliver({ owner, letter, original }: Entry): Promise<number> {
    const caller = this.#options.outbox.callerOf(owner);
    const status = await this.#post(letter, caller);
    if (status !== 404 || original === undefined) return status;
    const recreated = await this.#post(original, caller);
    return arrived(original, recreated) ? this.#post(letter, caller) : recreated;
  }

  async #post({ method, url, contentType, userAgent, body }: Letter, caller: Caller): Promise<number> {
    const sending = new AbortController();
    this.#sending = sending;
    const timer = setTimeout(() => sending.abort(), SEND_TIMEOUT_MS);
    const headers = { accept: contentTypeOf('protobuf'), 'content-type': contentType, 'user-agent': userAgent };
    const request = ownRequest(method, url, { caller, headers, signal: sending.signal });
    try {
      return (await bufferResponse(await this.#options.send({ ...request, body: Buffer.from(body, 'base64') }))).status;
    } finally {
      clearTimeout(timer);
    }
  }

  #judge(entry: Entry, status: number): void {
    const failures = (this.#failures.get(entry) ?? 0) + (status === NO_ANSWER ? 0 : 1);
    this.#failures.set(entry, failures);
    // A 401 may pass too: the author's token has expired, and its next one is yet to be seen.
    const passing = [NO_ANSWER, 401, 408, 429].includes(status) || status >= 500;

    if (arrived(entry.letter, status)) {
      this.#settle(entry, status, undefined);
    } else if (passing && failures < MAX_FAILURES) {
      const pause = Math.min(FIRST_PAUSE_MS * 2 ** Math.max(failures, 1), LONGEST_PAUSE_MS);
      this.#paused.set(entry.owner, { timer: setTimeout(() => this.resume(entry.owner), pause).unref(), status });
    } else if (status === 401) {
      const orphans = [...this.#options.outbox.entries()].filter(({ owner }) => owner === entry.owner);
      for (const orphan of orphans) this.#settle(orphan, status, 'unauthorized');
    } else {
      this.#settle(entry, status, 'refused');
    }
  }

  #settle(entry: Entry, status: number, loss: Loss | undefined): void {
    this.#options.outbox.remove(entry);
    this.#options.settled(entry, status, loss);
  }
}

/** A create that conflicts has arrived before, by an attempt whose answer was lost. */
function arrived({ method }: Letter, status: number): boolean {
  return (status >= 200 && status < 300) || (status === 409 && method === 'POST');
}
