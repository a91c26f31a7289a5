import { uptime } from 'node:os';
import { type Clock, timestamp } from '../base/clock.ts';
import { addressOf, type HostPort, hostPort } from '../base/net.ts';
import type { Log } from '../base/telemetry.ts';
import type { Cluster } from '../kube/credentials.ts';
import type { Handler } from '../kube/handler.ts';
import { type UnservedClient, WHY } from '../server/unserved.ts';
import type { Store } from '../store/store.ts';
import { proxyFor } from '../upstream/proxy.ts';
import type { Upstream } from '../upstream/upstream.ts';
import type { Health } from './annotation.ts';
import { LastOutage } from './last-outage.ts';
import type { Surroundings } from './reboot.ts';
import { type Rehearsal, rehearse } from './rehearsal.ts';
import { RequestRecorder } from './request-recorder.ts';
import { type Answers, serveAnswers } from './socket.ts';

interface SelfCheckOptions {
  readonly rootDir: string;
  readonly nodeName: string;
  readonly annotateNode: boolean;
  readonly networkPlugin: string;
  readonly address: string;
  readonly proxySecurePort: number;
  readonly cluster: Cluster;
  readonly log: Log;
  readonly clock: Clock;
}

/** The part of the hub's status that is about its clients. */
interface ClientStatus {
  readonly cache?: { readonly agents: readonly string[] };
  readonly leases?: { readonly items: readonly { readonly name: string }[] };
  readonly traffic: { readonly unserved?: readonly UnservedClient[] };
}

/** The part that the Node's annotation tells, besides the verdict. */
interface HealthStatus {
  readonly cache?: { readonly problem?: string; readonly damaged: number };
  readonly credentials: { readonly expires?: string };
}

/** The hub's part of `outpost doctor`: it remembers what clients ask, and rehearses an outage with that. */
export class SelfCheck {
  readonly recorder: RequestRecorder;
  readonly #options: SelfCheckOptions;
  readonly #store: Store;
  #stop: (() => void) | undefined;
  #lastOutage: LastOutage | undefined;

  constructor(options: SelfCheckOptions, store: Store) {
    this.#options = options;
    this.#store = store;
    this.recorder = new RequestRecorder(store.table('questions'), options.clock);
  }

  /** `handle` is the hub's whole chain of stages. `others` are the answers that other commands get on the socket. */
  async start(
    handle: Handler,
    { send, nodeLink: link }: Upstream,
    status: () => ClientStatus & HealthStatus,
    others: Answers,
  ): Promise<void> {
    const { rootDir, nodeName, annotateNode, log, clock } = this.#options;
    const evidence = async (): Promise<Rehearsal> => {
      const { readinessThrough } = await import('./offline-readiness.ts');
      return rehearse(this.recorder, handle, await readinessThrough(handle, this.#store, nodeName));
    };
    try {
      this.#stop = await serveAnswers(rootDir, { ...others, rehearsal: evidence });
    } catch (error) {
      log.warn({ error }, 'cannot make the socket for doctor');
    }
    if (!annotateNode) return;
    const { publishVerdict } = await import('./annotation.ts');
    const surroundings = (): Surroundings => surroundingsOf(this.#options, status());
    this.#lastOutage = new LastOutage(this.#store, link, clock);
    const health = (): Health => {
      const { cache, credentials } = status();
      return {
        certificateExpires: credentials.expires && timestamp(Date.parse(credentials.expires)),
        disk: cache?.problem !== undefined ? 'failing' : cache?.damaged ? 'damaged' : 'ok',
        lastOutage: this.#lastOutage?.get(),
      };
    };
    publishVerdict({ nodeName, send, link, log, clock, evidence, surroundings, health });
  }

  /** Before the store closes. */
  close(): void {
    this.#stop?.();
    this.#lastOutage?.close();
    this.recorder.close();
  }
}

/** What doctor judges clients by. `status` is absent while the hub is stopped. */
export function surroundingsOf(
  options: Pick<SelfCheckOptions, 'address' | 'proxySecurePort' | 'networkPlugin' | 'clock'> & {
    readonly cluster: Pick<Cluster, 'servers'>;
  },
  status: ClientStatus | undefined,
): Surroundings {
  return {
    hub: { host: options.address, port: options.proxySecurePort },
    servers: options.cluster.servers.map(addressOf),
    networkPlugin: options.networkPlugin,
    cachedAgents: status?.cache?.agents,
    offlineLeases: status?.leases?.items.map(({ name }) => name),
    unserved: status?.traffic.unserved?.map((client) => {
      return {
        ...client,
        why: WHY[client.reason],
        at: uptime() - (options.clock.date() - Date.parse(client.last)) / 1000,
      };
    }),
    proxyFor(address, environment): HostPort | undefined {
      try {
        const proxy = proxyFor(new URL(`https://${hostPort(address)}`), undefined, environment);
        return proxy && addressOf(proxy);
      } catch {
        // A pod's variables may hold anything.
        return undefined;
      }
    },
  };
}
