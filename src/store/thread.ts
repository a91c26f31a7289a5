import { createRequire } from 'node:module';
import { Worker } from 'node:worker_threads';
import type { Clock } from '../base/clock.ts';
import type { Calls, Priority, Reply, StoreOptions } from './protocol.ts';
import { DamageError } from './seal.ts';

interface Waiting {
  /** Only until the call has gone to the worker. */
  post: (() => void) | undefined;
  /** No later call of its priority goes to the worker before this one is answered. */
  readonly exclusive: boolean;
  resolve(result: never): void;
  reject(error: Error): void;
}

export class StallError extends Error {
  override readonly name = 'StallError';

  constructor() {
    super('the disk does not answer');
  }
}

/** Calls into the worker that owns the disk. One that dies is started again by the next call. */
export class DiskThread {
  readonly #options: StoreOptions;
  readonly #clock: Clock;
  readonly #waiting: Record<Priority, Waiting[]> = { vital: [], other: [] };
  #worker: Worker | undefined;
  #heardAt = 0;

  constructor(options: StoreOptions, clock: Clock) {
    this.#clock = clock;
    this.#options = options;
  }

  get busy(): boolean {
    return this.#waiting.vital.length + this.#waiting.other.length > 0;
  }

  /** For how many milliseconds the worker has had work and made no progress. A long queue alone does not count. */
  get silence(): number {
    return this.busy ? this.#clock.now() - this.#heardAt : 0;
  }

  /** Pods' views are read one at a time, or the worker would fill memory faster than this thread takes them. */
  call<Name extends keyof Calls>(
    priority: Priority,
    name: Name,
    args: Parameters<Calls[Name]>,
    transfer: ArrayBuffer[] = [],
  ): Promise<ReturnType<Calls[Name]>> {
    return new Promise((resolve, reject) => {
      if (!this.busy) this.#heardAt = this.#clock.now();
      const post = (): void => {
        this.#worker ??= this.#start();
        this.#worker.postMessage([priority, name, ...args], transfer);
      };
      const last = this.#waiting[priority].at(-1);
      const held = last?.exclusive || last?.post !== undefined;
      if (!held) post();
      const exclusive = priority === 'other' && name === 'read';
      this.#waiting[priority].push({ post: held ? post : undefined, exclusive, resolve, reject });
    });
  }

  /** Rejects with a StallError once the worker has been silent for this long. If it has already, no work starts. */
  unlessStalled<T>(work: () => Promise<T>, milliseconds: number): Promise<T> {
    if (this.silence > milliseconds) return Promise.reject(new StallError());
    return new Promise((resolve, reject) => {
      let timer: NodeJS.Timeout | undefined;
      const check = (): void => {
        if (this.silence > milliseconds) reject(new StallError());
        else timer = setTimeout(check, milliseconds - this.silence + 1);
      };
      work()
        .then(resolve, reject)
        .finally(() => clearTimeout(timer));
      check();
    });
  }

  /** Does not wait: a thread that is stuck in a write cannot be ended. */
  stop(): void {
    this.#worker?.unref();
    void this.#worker?.terminate();
  }

  #answered(reply: Exclude<Reply, 'progress'>): void {
    const waiting = this.#waiting[reply.priority].shift();
    if ('error' in reply) waiting?.reject(new (reply.damage ? DamageError : Error)(reply.error));
    else waiting?.resolve(reply.result as never);
    for (const held of waiting?.exclusive ? this.#waiting[reply.priority] : []) {
      held.post?.();
      held.post = undefined;
      if (held.exclusive) break;
    }
  }

  #start(): Worker {
    const worker = new Worker(createRequire(import.meta.url).resolve('#store-worker'), {
      workerData: this.#options,
      execArgv: [],
      resourceLimits: { maxYoungGenerationSizeMb: 2 },
    });
    let failure = new Error('the store is closed');
    worker.on('message', (reply: Reply) => {
      this.#heardAt = this.#clock.now();
      if (reply !== 'progress') this.#answered(reply);
    });
    worker.on('error', (error: Error) => {
      failure = error;
    });
    worker.on('exit', () => {
      this.#worker = undefined;
      for (const waiting of Object.values(this.#waiting).flatMap((priority) => priority.splice(0)))
        waiting.reject(failure);
    });
    return worker;
  }
}
