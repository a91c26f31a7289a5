import { unwatchFile, watchFile } from 'node:fs';
import type { Log } from '../../base/telemetry.ts';
import { type AuthInfo, type Read, readText } from './kubeconfig.ts';

/** Polling, unlike inotify, follows a symbolic link that is pointed elsewhere, which is how kubelet rotates. */
const POLL_MS = 2000;

/** A login that is read again whenever one of its files changes. */
export class FollowedLogin {
  login: AuthInfo = { cluster: { servers: [] }, credential: {} };
  /** The last reading lacked the kubeconfig itself, or its CA. `login` is then an earlier one. */
  missing = false;
  /** Called after each reading but the first. */
  onReading: (() => void) | undefined;
  readonly #load: (read: Read) => Promise<AuthInfo>;
  readonly #log: Log;
  readonly #files = new Set<string>();
  #reading = Promise.resolve();
  #complaint: string | undefined;
  #closed = false;

  constructor(load: (read: Read) => Promise<AuthInfo>, log: Log) {
    this.#load = load;
    this.#log = log;
  }

  /** The first reading, which throws where later ones keep what they had. */
  async open(): Promise<void> {
    this.login = await this.#load(this.#read);
  }

  /** Never rejects. */
  readonly refresh = (): Promise<void> => {
    this.#reading = this.#reading.then(() => this.#reload()).then(() => this.onReading?.());
    return this.#reading;
  };

  close(): void {
    this.#closed = true;
    for (const file of this.#files) unwatchFile(file, this.refresh);
  }

  readonly #read: Read = (file) => {
    if (!this.#files.has(file) && !this.#closed)
      watchFile(file, { interval: POLL_MS, persistent: false }, this.refresh);
    this.#files.add(file);
    return readText(file);
  };

  async #reload(): Promise<void> {
    try {
      const login = await this.#load(this.#read);
      this.missing = false;
      if (login.problem && !this.login.problem) throw new Error(login.problem);
      this.#complaint = undefined;
      if (JSON.stringify(login) === JSON.stringify(this.login)) return;
      this.login = login;
      this.#log.info({}, 'the credentials on disk have changed');
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === 'ENOENT') this.missing = true;
      const reason = (error as Error).message;
      if (reason !== this.#complaint) this.#log.warn({ reason }, 'cannot read the credentials; keeping the last ones');
      this.#complaint = reason;
    }
  }
}
