import { X509Certificate } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { backOff } from '../../base/back-off.ts';
import type { Clock } from '../../base/clock.ts';
import type { Log } from '../../base/telemetry.ts';
import { type KeyPair, readSavedPair, saver, validityOf } from './key-pair.ts';

/** The clock can jump, and the server can refuse the certificate, so no wait is trusted for longer than this. */
const CHECK_MS = 2000;
const RETRIES = { firstMs: 1000, longestMs: 15 * 60_000 };

export interface KeptCertificateOptions {
  readonly file: string;
  /** Files to take one from where `file` has none. They are never written. */
  readonly inherited?: readonly string[];
  /** For the log: "serving certificate". */
  readonly what: string;
  readonly log: Log;
  readonly clock: Clock;
  obtain(signal: AbortSignal): Promise<KeyPair>;
  /** Whether a saved certificate still fits the settings. */
  suits?(certificate: X509Certificate): boolean;
  onChange?(): void;
}

/** A certificate that is kept on disk, and obtained anew when most of its life has passed. */
export class KeptCertificate {
  /** It may have expired: it stays until there is a better one. */
  current: KeyPair | undefined;
  /** Why the last attempt to obtain one failed. */
  problem: string | undefined;
  readonly #options: KeptCertificateOptions;
  readonly #source: string | undefined;
  readonly #save: (text: string) => Promise<void>;
  #refused: unknown;
  readonly #closing = new AbortController();
  /** Between 70% and 90% as in kubelet, so that a fleet does not renew all at once. */
  readonly #renewAtShare = 0.7 + Math.random() * 0.2;

  constructor(options: KeptCertificateOptions) {
    this.#options = options;
    this.#save = saver(options.file, options.log);
    for (const file of [options.file, ...(options.inherited ?? [])]) {
      const saved = readSavedPair(file, options.log);
      if (!saved || options.suits?.(new X509Certificate(saved.cert)) === false) continue;
      [this.current, this.#source] = [saved, file];
      break;
    }
  }

  /** The server answered 401 to this login. A rebuilt cluster does so to a certificate that has months left. */
  rejected(login: object): void {
    if (login === this.current) this.#refused = login;
  }

  /** Saves a new certificate, and puts it to use. */
  async adopt(pair: KeyPair): Promise<void> {
    const { what, log, onChange } = this.#options;
    const expires = new Date(validityOf(pair.cert).to);
    await this.#save(pair.cert + pair.key);
    this.current = pair;
    this.problem = undefined;
    log.info({ expires }, `obtained a ${what}`);
    onChange?.();
  }

  start(): void {
    // Only closing ends the loop, by aborting its sleep.
    this.#keep().catch(() => {});
  }

  close(): void {
    this.#closing.abort();
  }

  #untilRenewal(): number {
    if (!this.current || this.current === this.#refused) return 0;
    const { from, to } = validityOf(this.current.cert);
    return from + (to - from) * this.#renewAtShare - this.#options.clock.date();
  }

  async #keep(): Promise<never> {
    const { file, what, log, obtain } = this.#options;
    const { signal } = this.#closing;
    if (this.current && this.#source !== file) await this.#save(this.current.cert + this.current.key);
    for (let attempts = 1; ; attempts++) {
      for (let wait = this.#untilRenewal(); wait > 0; wait = this.#untilRenewal()) {
        attempts = 1;
        await sleep(Math.min(wait, CHECK_MS), undefined, { signal });
      }
      try {
        await this.adopt(await obtain(signal));
      } catch (error) {
        signal.throwIfAborted();
        if (!this.problem) log.warn({ error: (error as Error).message }, `cannot obtain a ${what}; trying again`);
        this.problem = (error as Error).message;
      }
      // After a success too: to a clock that runs far ahead every new certificate looks old.
      await sleep(backOff(RETRIES, attempts), undefined, { signal });
    }
  }
}
