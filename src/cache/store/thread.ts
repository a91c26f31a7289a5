import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import type { Calls, Reply, StoreOptions } from './protocol.ts';
import { DamageError } from './seal.ts';

interface Waiting {
  readonly since: number;
  resolve(result: never): void;
  reject(error: Error): void;
}

/** Calls into the worker that owns the disk. One that dies is started again by the next call. */
export class DiskThread {
  readonly #options: StoreOptions;
  readonly #waiting: Waiting[] = [];
  #worker: Worker | undefined;

  constructor(options: StoreOptions) {
    this.#options = options;
  }

  /** How long the oldest unanswered call has waited, in milliseconds. */
  get delay(): number {
    return this.#waiting[0] ? performance.now() - this.#waiting[0].since : 0;
  }

  call<Name extends keyof Calls>(
    name: Name,
    args: Parameters<Calls[Name]>,
    transfer: ArrayBuffer[] = [],
  ): Promise<ReturnType<Calls[Name]>> {
    return new Promise((resolve, reject) => {
      this.#worker ??= this.#start();
      this.#worker.postMessage([name, ...args], transfer);
      this.#waiting.push({ since: performance.now(), resolve, reject });
    });
  }

  /** Does not wait: a thread that is stuck in a write cannot be ended. */
  stop(): void {
    this.#worker?.unref();
    void this.#worker?.terminate();
  }

  #start(): Worker {
    const worker = new Worker(createRequire(import.meta.url).resolve('#store-worker'), {
      workerData: this.#options,
      execArgv: [],
      resourceLimits: { maxYoungGenerationSizeMb: 2 },
    });
    let failure = new Error('the store is closed');
    worker.on('message', (reply: Reply) => {
      const waiting = this.#waiting.shift();
      if ('error' in reply) waiting?.reject(new (reply.damage ? DamageError : Error)(reply.error));
      else waiting?.resolve(reply.result as never);
    });
    worker.on('error', (error) => {
      failure = error;
    });
    worker.on('exit', () => {
      this.#worker = undefined;
      for (const waiting of this.#waiting.splice(0)) waiting.reject(failure);
    });
    return worker;
  }
}

export async function unlessStalled<T>(work: Promise<T>, milliseconds: number): Promise<T> {
  const done = new AbortController();
  const timeout = sleep(milliseconds, undefined, { signal: done.signal }).then(() => Promise.reject(stalled()));
  return Promise.race([work, timeout]).finally(() => done.abort());
}

export function stalled(): Error {
  return new Error('the disk does not answer');
}
