import type { Clock } from '../../base/clock.ts';
import { SettingError } from '../../base/setting-error.ts';
import { gauge, type Log, type Metric, type Observable } from '../../base/telemetry.ts';
import type { Cluster, Credential, CredentialSource } from '../../kube/credentials.ts';
import { UnreachableError } from '../../kube/status.ts';
import type { KeptCertificate } from '../pki/kept-certificate.ts';
import { type KeyPair, nodeNameIn, validityOf } from '../pki/key-pair.ts';
import type { Connect } from './bootstrap.ts';
import { ExecPlugin } from './exec-plugin.ts';
import { FollowedLogin } from './followed-login.ts';
import { type LoginOptions, loginSource } from './logins.ts';
import { ownCertificate } from './own-certificate.ts';
import { Recovery } from './recovery.ts';

export interface CredentialsReport {
  /** The setting that they come from. */
  readonly source: string;
  readonly kind: 'certificate' | 'token' | 'exec' | 'none';
  /** When the client certificate expires, or did. */
  readonly expires?: string;
  /** Why the node's requests are treated as offline, and what to do about it. */
  readonly problem?: string;
}

/** Reads the files, and throws a `SettingError` where they will not do. It writes and sends nothing before `start`. */
export async function openCredentials(options: LoginOptions, log: Log, clock: Clock): Promise<Credentials> {
  const { setting, load } = loginSource(options);
  const followed = new FollowedLogin(load, log);
  try {
    await followed.open();
    return new Credentials(options, setting, followed, log, clock);
  } catch (error) {
    followed.close();
    throw error instanceof SettingError ? error : new SettingError(`${setting}: ${(error as Error).message}`);
  }
}

/** The cluster, and this process's login to it. Pass it to `createUpstream` as both. */
export class Credentials implements CredentialSource, Observable<CredentialsReport> {
  readonly cluster: Cluster;
  /** From the settings, else from the credentials. */
  readonly nodeName: string | undefined;
  readonly followed: FollowedLogin;
  readonly #setting: string;
  readonly #log: Log;
  readonly #clock: Clock;
  readonly #plugin: ExecPlugin | undefined;
  readonly #own: KeptCertificate | undefined;
  readonly #recovery: Recovery | undefined;
  readonly #expiries = new WeakMap<Credential, number>();
  /** Expired by the server's clock, whatever this machine's says. */
  readonly #lapsed = new WeakSet<Credential>();
  #connect: Connect | undefined;
  #rereading: Promise<void> | undefined;
  #failing = false;

  constructor(options: LoginOptions, setting: string, followed: FollowedLogin, log: Log, clock: Clock) {
    const { cluster, credential, exec, user, problem } = followed.login;
    const servers = options.serverAddr?.length ? options.serverAddr : cluster.servers;
    let discovered = '';
    this.cluster = {
      ...cluster,
      servers,
      get ca(): string | undefined {
        const { ca } = followed.login.cluster;
        return ca === '' ? discovered : ca;
      },
    };
    this.nodeName =
      options.nodeName ?? (credential.cert ? nodeNameIn(credential.cert) : /^system:node:(.+)$/.exec(user ?? '')?.[1]);
    this.#setting = setting;
    this.followed = followed;
    this.#log = log;
    this.#clock = clock;
    this.#plugin = exec && new ExecPlugin(exec, log, clock);

    const bootstraps = options.bootstrapFile !== undefined || options.joinToken !== undefined;
    // A certificate that a power cut has damaged, or that kubelet has yet to get, must not cost the node its cache.
    const mistaken = !this.nodeName || (options.kubeconfig !== undefined && problem?.startsWith('ENOENT'));
    if (problem && mistaken && !bootstraps) throw new Error(problem);
    if (servers.length === 0) throw new SettingError(`--server-addr is needed with ${setting}`);
    if (!bootstraps && !(options.otaUpgrades && this.nodeName)) return;
    if (!this.nodeName) throw new SettingError('--node-name is needed to ask for a certificate with a bootstrap token');
    const needed = (): boolean => !this.#plugin && !this.#works(this.#given());
    const onDiscovery = (ca: string): void => {
      discovered = ca;
    };
    const own = { nodeName: this.nodeName, cluster: this.cluster, log, clock, needed, onDiscovery };
    this.#own = ownCertificate(options, own, () => this.#connect as Connect);
    this.#recovery = new Recovery(this.#own, { ...own, organizations: options.hubCertOrganizations ?? [] });
  }

  /** Runs the exec plugin, and keeps the hub's own certificate. It waits for neither. */
  start(connect: Connect): void {
    this.#connect = connect;
    this.#own?.start();
    void this.#plugin?.run();
  }

  /** For a command, which has no cache to answer from and would rather wait for a slow exec plugin. */
  async ready(): Promise<void> {
    await this.#plugin?.run();
  }

  current(): Credential | Promise<Credential> {
    if (this.#plugin) return this.#plugin.current();
    return this.#rereading ? this.#rereading.then(() => this.#current()) : this.#current();
  }

  /** The client certificate, also where it has expired by this machine's clock. */
  certificate(): KeyPair | undefined {
    const { cert, key } = this.#plugin?.last ?? this.#best() ?? {};
    return cert && key ? { cert, key } : undefined;
  }

  /** Starts asking for a certificate with this bootstrap token. False, and nothing changes, where none is needed. */
  recoverWith(token: string): boolean {
    if (this.#plugin || this.#works(this.#best()) || !this.#recovery || !this.#connect) return false;
    this.#recovery.start(this.#connect, token);
    return true;
  }

  rejected(credential: Credential, serverTime: number): void {
    this.#plugin?.rejected(credential);
    this.#own?.rejected(credential);
    if (serverTime > this.#expiry(credential)) this.#lapsed.add(credential);
    this.#rereading ??= this.followed.refresh().then(() => {
      this.#rereading = undefined;
    });
  }

  report(): CredentialsReport {
    const best = this.#best();
    return {
      source: this.#setting,
      kind: this.#plugin ? 'exec' : best?.cert ? 'certificate' : best?.token ? 'token' : 'none',
      expires: best?.cert && new Date(this.#expiry(best)).toISOString(),
      problem: this.#plugin ? this.#plugin.problem : this.#works(best) ? undefined : this.#problem(),
    };
  }

  metrics(): Metric[] {
    const { expires, problem } = this.report();
    return [
      gauge('outpost_credentials_usable', 'Whether there are credentials to send requests with.', problem ? 0 : 1),
      gauge(
        'outpost_client_certificate_expiry_timestamp_seconds',
        'When the client certificate in use expires.',
        expires ? Date.parse(expires) / 1000 : undefined,
      ),
    ];
  }

  close(): void {
    this.followed.close();
    this.#plugin?.close();
    this.#own?.close();
    this.#recovery?.close();
  }

  #current(): Credential {
    const best = this.#best();
    if (this.#works(best)) {
      if (this.#failing) this.#log.info({}, "the node's credentials work again");
      this.#failing = false;
      return best as Credential;
    }
    const reason = this.#problem();
    if (!this.#failing) this.#log.error({ reason }, "the node's requests are treated as offline");
    this.#failing = true;
    throw new UnreachableError(reason);
  }

  #given(): Credential | undefined {
    const { credential, problem } = this.followed.login;
    return problem ? undefined : credential;
  }

  #best(): Credential | undefined {
    const given = this.#given();
    const own = this.#own?.current;
    return this.#works(given) || (given && !this.#works(own)) ? given : own;
  }

  #works(credential: Credential | undefined): boolean {
    return credential !== undefined && this.#clock.date() <= this.#expiry(credential) && !this.#lapsed.has(credential);
  }

  #expiry(credential: Credential): number {
    let expiry = this.#expiries.get(credential);
    if (expiry === undefined) {
      expiry = credential.cert ? validityOf(credential.cert).to : Number.POSITIVE_INFINITY;
      this.#expiries.set(credential, expiry);
    }
    return expiry;
  }

  #problem(): string {
    const best = this.#best();
    const what = best
      ? `the node's client certificate expired at ${new Date(this.#expiry(best)).toISOString()}`
      : this.followed.login.problem;
    const token = 'a new token from `kubeadm token create`';
    if (!this.#own) {
      return `${what}; put a new certificate where ${this.#setting} finds it, or restart outpost with --join-token and ${token}`;
    }
    if (!this.#own.problem) return `${what}; the hub is asking for one with its bootstrap token`;
    return `${what}, and the hub cannot get one: ${this.#own.problem}; give --bootstrap-file or --join-token ${token}`;
  }
}
