import { execFile } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import { backOff } from '../../base/back-off.ts';
import type { Clock } from '../../base/clock.ts';
import type { Log } from '../../base/telemetry.ts';
import type { Credential, CredentialSource } from '../../kube/credentials.ts';
import { UnreachableError } from '../../kube/status.ts';
import { parseKeyPair } from '../pki/key-pair.ts';

/** A request waits for a run only this long after its start. Then it fails, so that the cache can answer. */
const WAIT_MS = 1000;
const RUN_TIMEOUT_MS = 60_000;
const RETRIES = { firstMs: 1000, longestMs: 10_000 };
/** The next run starts this long before the credential expires, so that no request has to wait for it. */
const AHEAD_MS = 60_000;

export interface ExecConfig {
  readonly command: string;
  readonly args: readonly string[];
  readonly env: Readonly<Record<string, string>>;
  readonly apiVersion: string;
  /** What `provideClusterInfo` tells the plugin. */
  readonly cluster?: object;
}

/** Credentials from a program, by client-go's ExecCredential protocol. */
export class ExecPlugin implements CredentialSource {
  /** Why the last run failed. */
  problem: string | undefined;
  /** What the last good run gave. */
  last: Credential = {};
  readonly #config: ExecConfig;
  readonly #log: Log;
  readonly #clock: Clock;
  readonly #closing = new AbortController();
  #held: { credential: Credential; renewAt: number; expiresAt: number } | undefined;
  #running: { finished: Promise<void>; waited: Promise<void> } | undefined;
  #notBefore = 0;
  #failures = 0;

  constructor(config: ExecConfig, log: Log, clock: Clock) {
    this.#clock = clock;
    this.#config = config;
    this.#log = log;
  }

  current(): Credential | Promise<Credential> {
    if (this.#clock.date() >= (this.#held?.renewAt ?? 0)) void this.run();
    const usable = this.#held && this.#clock.date() < this.#held.expiresAt;
    return usable || !this.#running ? this.#credential() : this.#running.waited.then(() => this.#credential());
  }

  rejected(credential: Credential): void {
    // One that is brand new is the server's to refuse, and the caller is told so.
    if (credential === this.#held?.credential && this.#clock.now() >= this.#notBefore) this.#held = undefined;
  }

  /** Resolves when the run in progress, or a new one if it is time, has finished. */
  async run(): Promise<void> {
    if (!this.#running && this.#clock.now() >= this.#notBefore) {
      const finished = this.#obtain().finally(() => {
        this.#running = undefined;
      });
      this.#running = { finished, waited: Promise.race([finished, sleep(WAIT_MS, undefined, { ref: false })]) };
    }
    await this.#running?.finished;
  }

  close(): void {
    this.#closing.abort();
  }

  /** A credential that has expired by this machine's clock is still worth a try where there is no other. */
  #credential(): Credential {
    if (this.#held) return this.#held.credential;
    throw new UnreachableError(this.problem ?? `the exec plugin ${this.#config.command} has not finished`);
  }

  async #obtain(): Promise<void> {
    const { command } = this.#config;
    try {
      const { credential, expiresAt } = parseOutput(await this.#execute());
      const renewAt = expiresAt - Math.min(AHEAD_MS, (expiresAt - this.#clock.date()) / 4);
      const same = JSON.stringify(credential) === JSON.stringify(this.last);
      this.last = same ? this.last : credential;
      this.#held = { credential: this.last, renewAt, expiresAt };
      if (this.problem) this.#log.info({ command }, 'the exec plugin works again');
      this.problem = undefined;
      this.#failures = 0;
    } catch (error) {
      const problem = `the exec plugin ${command} failed: ${(error as Error).message}`;
      if (!this.problem && !this.#closing.signal.aborted) this.#log.warn({ reason: problem }, 'no credentials');
      this.problem = problem;
      if (this.#held && this.#clock.date() >= this.#held.expiresAt) this.#held = undefined;
      this.#failures++;
    }
    this.#notBefore = this.#clock.now() + backOff(RETRIES, 1 + this.#failures);
  }

  #execute(): Promise<string> {
    const { command, args, apiVersion, cluster } = this.#config;
    const info = JSON.stringify({ kind: 'ExecCredential', apiVersion, spec: { cluster, interactive: false } });
    const env = { ...process.env, ...this.#config.env, KUBERNETES_EXEC_INFO: info };
    const options = { env, timeout: RUN_TIMEOUT_MS, killSignal: 'SIGKILL', signal: this.#closing.signal } as const;
    return new Promise((resolve, reject) => {
      execFile(command, args, options, (error, stdout) => {
        // Its arguments and its output may hold secrets, and this reaches logs and clients.
        const how = typeof error?.code === 'number' ? `exit code ${error.code}` : (error?.code ?? error?.signal);
        if (error) reject(new Error(`${how}; run it by hand to see why`));
        else resolve(stdout);
      }).stdin?.end();
    });
  }
}

function parseOutput(output: string): { credential: Credential; expiresAt: number } {
  let status: Record<string, string | undefined>;
  try {
    status = JSON.parse(output).status ?? {};
  } catch {
    throw new Error('it did not print JSON');
  }
  const { token, clientCertificateData: cert, clientKeyData: key = '', expirationTimestamp = '' } = status;
  if (!token && !cert) throw new Error('it printed neither a token nor a certificate');
  return {
    credential: { ...(cert && parseKeyPair(cert, key, 'its output')), token },
    expiresAt: Date.parse(expirationTimestamp) || Number.POSITIVE_INFINITY,
  };
}
