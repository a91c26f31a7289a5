import { Notifier } from '../base/notifier.ts';
import type { Credential, CredentialSource } from '../kube/credentials.ts';
import type { Link } from '../kube/handler.ts';

/** Credentials expire and files change without a word, so they are looked at this often while somebody cares. */
const POLL_MS = 1000;
/** While the server refuses the node's credentials, it is asked again this often. */
const RECHECK_MS = 3000;

/**
 * The link as the node has it: online while a server is up and the node's credentials can work. It stands between the
 * credentials and their users, and so learns from every request.
 */
export class NodeLink extends Notifier<[online: boolean]> implements Link, CredentialSource {
  online = true;

  readonly #servers: Link;
  readonly #credentials: CredentialSource;
  readonly #isRefused: () => Promise<boolean>;
  #present = true;
  #refused = false;
  #confirming = false;
  #poller: NodeJS.Timeout | undefined;
  #recheck: NodeJS.Timeout | undefined;
  #closed = false;

  /** `isRefused` asks the server itself, since a 401 may also be a pod's or an aggregated API's. */
  constructor(servers: Link, credentials: CredentialSource, isRefused: () => Promise<boolean>) {
    super();
    this.#servers = servers;
    this.#credentials = credentials;
    this.#isRefused = isRefused;
    servers.onChange(() => this.#update());
  }

  override onChange(listener: (online: boolean) => void): () => void {
    const stop = super.onChange(listener);
    this.#update();
    return stop;
  }

  current(): Credential | Promise<Credential> {
    try {
      const credential = this.#credentials.current();
      return credential instanceof Promise ? credential.then(this.#found, this.#missing) : this.#found(credential);
    } catch (error) {
      return this.#missing(error);
    }
  }

  rejected(credential: Credential, serverTime: number): void {
    this.#credentials.rejected(credential, serverTime);
    if (!this.#refused) void this.#confirm();
  }

  /** Looks at the credentials now. Never rejects. */
  async poll(): Promise<void> {
    try {
      await this.current();
    } catch {
      // `current` has taken note.
    }
  }

  close(): void {
    this.#closed = true;
    clearTimeout(this.#recheck);
    this.#watchCredentials();
  }

  readonly #found = (credential: Credential): Credential => {
    this.#present = true;
    this.#update();
    return credential;
  };

  readonly #missing = (error: unknown): never => {
    this.#present = false;
    this.#update();
    throw error;
  };

  async #confirm(): Promise<void> {
    if (this.#confirming || this.#closed) return;
    this.#confirming = true;
    this.#refused = await this.#isRefused().catch(() => false);
    this.#confirming = false;
    if (this.#refused) this.#recheck = setTimeout(() => this.#confirm(), RECHECK_MS).unref();
    this.#update();
  }

  #update(): void {
    this.#watchCredentials();
    const online = this.#servers.online && this.#present && !this.#refused;
    if (online === this.online) return;
    this.online = online;
    this.notify(online);
  }

  #watchCredentials(): void {
    if (!this.#closed && (this.isHeard || !this.#present)) {
      this.#poller ??= setInterval(() => this.poll(), POLL_MS).unref();
    } else if (this.#poller) {
      clearInterval(this.#poller);
      this.#poller = undefined;
    }
  }
}
