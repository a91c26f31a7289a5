import { X509Certificate } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { join } from 'node:path';
import { connect } from 'node:tls';
import type { Clock } from '../base/clock.ts';
import { addressOf } from '../base/net.ts';
import type { Log } from '../base/telemetry.ts';
import type { Forwarding } from '../filtering/api.ts';
import type { Cluster } from '../kube/credentials.ts';
import { familyOf, SERVICE_NAMES, type Service } from '../kube/objects.ts';
import { callJson } from '../kube/own-request.ts';
import type { Offer } from '../server/forward/forwarder.ts';
import type { Listeners } from '../server/listeners.ts';
import type { Upstream } from '../upstream/upstream.ts';
import type { KeyPair } from './pki/key-pair.ts';
import type { LocalCa } from './pki/local-ca.ts';
import { makeServiceCa, namesIn, openServiceCa, type ServiceCa } from './pki/service-ca.ts';
import type { ServingCertificate } from './pki/serving.ts';

const TIMEOUT_MS = 30_000;
const RETRY_MS = 15_000;

export interface ForwardingReport {
  readonly port: number;
  /** Under which the hub answers for the Service. Empty while it does not. */
  readonly names: readonly string[];
  readonly problem?: string | undefined;
}

interface ForwardingOptions {
  readonly rootDir: string;
  readonly address: string;
  readonly forwardPort: number;
  readonly cluster: Cluster;
  readonly log: Log;
  readonly clock: Clock;
}

interface Parts {
  readonly local: LocalCa;
  readonly serving: ServingCertificate;
  readonly upstream: Upstream;
  /** Tells the filters. */
  publish(input: Forwarding | undefined): void;
}

/** The cluster is such that forwarding would break clients. */
class Unsuitable extends Error {}

/** Stands in for the `kubernetes` Service, once the hub has a port, a certificate and a server to relay to. */
export class ServiceForwarding {
  readonly #options: ForwardingOptions;
  readonly #parts: Parts;
  readonly #dir: string;
  readonly #closing = new AbortController();
  #ca: ServiceCa | undefined;
  #active = false;
  #problem: string | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(options: ForwardingOptions, parts: Parts) {
    this.#options = options;
    this.#parts = parts;
    this.#dir = join(options.rootDir, 'pki');
    this.#ca = openServiceCa(this.#dir, parts.local, options.log);
  }

  /** What to show on the hub's own address. */
  get certificate(): KeyPair {
    const { serving } = this.#parts;
    return (!serving.clusterSigned && this.#ca?.bridged) || serving.current;
  }

  /** Needs no API server. */
  async start(listeners: Listeners): Promise<void> {
    const { address: host, forwardPort: port, log } = this.#options;
    const { link, dialRaw: dial } = this.#parts.upstream;
    try {
      const clusterIP = (): string | undefined => this.#ca?.clusterIP;
      await listeners.forward({ host, port, link, dial, clusterIP, offer: (name) => this.#offer(name) });
    } catch (error) {
      this.#problem = (error as Error).message;
      return log.error({ error }, 'the kubernetes Service is not forwarded');
    }
    this.#activate(this.#ca !== undefined);
    void this.#check();
  }

  report(): ForwardingReport {
    const names = this.#active && this.#ca ? namesIn(this.#ca.serving.cert) : [];
    const own = [this.#options.address, '127.0.0.1', '::1'];
    return {
      port: this.#options.forwardPort,
      names: names.filter((name) => !own.includes(name)),
      problem: this.#problem,
    };
  }

  close(): void {
    this.#closing.abort();
    clearTimeout(this.#timer);
  }

  #activate(active: boolean): void {
    this.#active = active;
    this.#parts.publish(active && this.#ca ? { port: this.#options.forwardPort, ca: this.#ca.ca } : undefined);
  }

  #offer(name: string): Offer | undefined {
    const { serving } = this.#parts;
    const ca = this.#ca;
    const covers = ({ cert }: KeyPair): boolean => namesIn(cert).includes(name.toLowerCase() || `${ca?.clusterIP}`);
    if (serving.clusterSigned && covers(serving.current)) return { certificate: serving.current };
    // The bridged chain also suits a pod that has only the local CA.
    const certificate = ca && [ca.bridged, ca.serving].find(covers);
    return certificate && { certificate, authority: ca };
  }

  /** Once for each start of the hub, as soon as the server answers. */
  async #check(): Promise<void> {
    const { log, clock } = this.#options;
    try {
      const service = await this.#learn(AbortSignal.any([this.#closing.signal, AbortSignal.timeout(TIMEOUT_MS)]));
      const have = this.#ca?.clusterIP === service.clusterIP ? namesIn(this.#ca.serving.cert) : undefined;
      if (!have || service.names.some((name) => !have.includes(name))) {
        this.#ca = await makeServiceCa(this.#dir, this.#parts.local, service, log, clock.date());
      }
      this.#problem = undefined;
      this.#activate(true);
    } catch (error) {
      if (this.#closing.signal.aborted) return;
      const { message } = error as Error;
      if (error instanceof Unsuitable) {
        this.#problem = message;
        log.warn({ why: message }, 'the kubernetes Service is not forwarded');
        return this.#activate(false);
      }
      if (!this.#active) this.#problem = `the Service's address is not known yet: ${message}`;
      this.#timer = setTimeout(() => this.#check(), RETRY_MS).unref();
    }
  }

  /** The server's own certificate has the names that clients can have been using, whatever the cluster's domain. */
  async #learn(signal: AbortSignal): Promise<{ clusterIP: string; names: string[] }> {
    const { address, cluster } = this.#options;
    const { send, dialRaw } = this.#parts.upstream;
    // First, since its own requests would come back to the hub, and none would be answered.
    if (this.#ca) await this.#refuseLoop(this.#ca.clusterIP);
    const { spec } = await callJson<Service>(send, 'GET', '/api/v1/namespaces/default/services/kubernetes', { signal });
    const clusterIP = spec?.clusterIPs?.find((ip) => familyOf(ip) === familyOf(address));
    if (!clusterIP) throw new Unsuitable(`it has no ${familyOf(address)} address, as the hub has; see --dummy-if-ip`);
    await this.#refuseLoop(clusterIP);

    const trust = {
      ca: cluster.ca,
      allowPartialTrustChain: true,
      checkServerIdentity: (): undefined => undefined,
    };
    const socket = connect({ socket: await dialRaw(signal), rejectUnauthorized: false, ...trust });
    try {
      await once(socket, 'secureConnect', { signal });
      const names = socket.authorized ? namesIn(new X509Certificate(socket.getPeerCertificate().raw)) : [];
      if (!names.includes(clusterIP)) {
        throw new Unsuitable(
          `the hub's server has no certificate for ${clusterIP}, so no client could be relayed to it`,
        );
      }
      return { clusterIP, names: names.filter((name) => name.startsWith(`${SERVICE_NAMES[2]}.`)) };
    } finally {
      socket.on('error', () => {}).destroy();
    }
  }

  /** Throws where one of the hub's own servers is the Service, under whatever name. */
  async #refuseLoop(clusterIP: string): Promise<void> {
    for (const { host } of this.#options.cluster.servers.map(addressOf)) {
      // A name that does not resolve here is a proxy's to resolve, or will be looked at again.
      const found = await lookup(host, { all: true }).catch(() => []);
      if (found.some(({ address }) => address === clusterIP)) {
        throw new Unsuitable('the hub itself reaches the API server through it');
      }
    }
  }
}
