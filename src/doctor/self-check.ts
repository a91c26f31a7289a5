import { uptime } from 'node:os';
import { addressOf, type HostPort, hostPort } from '../base/net.ts';
import type { HubOptions, HubStatus } from '../hub.ts';
import type { Handler, Stage } from '../kube/handler.ts';
import { WHY } from '../server/unserved.ts';
import type { Store } from '../store/store.ts';
import { proxyFor } from '../upstream/proxy.ts';
import type { Upstream } from '../upstream/upstream.ts';
import { Questions } from './questions.ts';
import type { Surroundings } from './reboot.ts';
import { cutOffRehearsals, type Rehearsal, rehearse } from './rehearsal.ts';
import { serveRehearsals } from './socket.ts';

/** The hub's part of `outpost doctor`: it remembers what clients ask, and rehearses an outage with that. */
export class SelfCheck {
  /** Goes at the top of the chain. */
  readonly remembering: Stage;
  /** Goes just above the upstream. */
  readonly cuttingOff: Stage = cutOffRehearsals;
  readonly #options: HubOptions;
  readonly #store: Store;
  readonly #questions: Questions;
  #chain!: Handler;
  #stop: (() => void) | undefined;

  constructor(options: HubOptions, store: Store) {
    this.#options = options;
    this.#store = store;
    this.#questions = new Questions(store.table('questions'));
    this.remembering = (next): Handler => {
      this.#chain = next;
      return this.#questions.stage(next);
    };
  }

  async start({ send, link }: Upstream, status: () => HubStatus): Promise<void> {
    const { rootDir, nodeName, annotateNode, log } = this.#options;
    try {
      this.#stop = await serveRehearsals(rootDir, () => this.#rehearse());
    } catch (error) {
      log.warn({ error }, 'cannot make the socket for doctor');
    }
    if (!annotateNode) return;
    const { publishVerdict } = await import('./annotation.ts');
    const surroundings = (): Surroundings => surroundingsOf(this.#options, status());
    publishVerdict({ nodeName, send, link, log, evidence: () => this.#rehearse(), surroundings });
  }

  /** Before the store closes. */
  close(): void {
    this.#stop?.();
    this.#questions.close();
  }

  async #rehearse(): Promise<Rehearsal> {
    const { surveyChain } = await import('./offline-readiness.ts');
    return rehearse(this.#questions, this.#chain, await surveyChain(this.#chain, this.#store, this.#options.nodeName));
  }
}

/** What doctor judges clients by. `status` is absent while the hub is stopped. */
export function surroundingsOf(options: HubOptions, status: HubStatus | undefined): Surroundings {
  return {
    hub: { host: options.address, port: options.proxySecurePort },
    servers: options.credentials.cluster.servers.map(addressOf),
    cachedAgents: status?.cache?.agents,
    unserved: status?.traffic.unserved?.map((client) => {
      return { ...client, why: WHY[client.reason], at: uptime() - (Date.now() - Date.parse(client.last)) / 1000 };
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
