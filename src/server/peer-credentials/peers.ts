import type { Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { isConnected } from '../../base/net.ts';
import { yielder } from '../../base/proc.ts';
import type { Log } from '../../base/telemetry.ts';
import type { Unserved } from '../unserved.ts';
import { isTrustedUser, TrustedProcesses } from './processes.ts';
import { findOwners } from './sockets.ts';

/** The kernel can skip a row when its table changes between two pages. */
const ATTEMPTS = 3;
/** A refusal takes a pass over all processes. A rest after it leaves the event loop free to work through a flood. */
const REST_MS = 20;

interface Query {
  readonly socket: Socket;
  readonly answer: (isNode: boolean | undefined) => void;
  attempts: number;
}

/** Tells whether a loopback connection is the node's. Questions are batched, so a flood costs few passes over /proc. */
export class PeerCredentials {
  readonly #processes: TrustedProcesses;
  readonly #executables: readonly string[];
  readonly #log: Log;
  readonly #unserved: Unserved;
  #waiting: Query[] = [];
  #working = false;
  #refused = false;

  constructor(trustedExecutables: readonly string[], log: Log, unserved: Unserved) {
    this.#processes = new TrustedProcesses(trustedExecutables);
    this.#executables = trustedExecutables;
    this.#log = log;
    this.#unserved = unserved;
  }

  /** Undefined where it cannot tell this time. */
  isNode(socket: Socket): Promise<boolean | undefined> {
    return new Promise((answer) => {
      this.#waiting.push({ socket, answer, attempts: 0 });
      if (!this.#working) void this.#work();
    });
  }

  async #work(): Promise<void> {
    this.#working = true;
    while (this.#waiting.length > 0) {
      const batch = this.#waiting;
      this.#waiting = [];
      await this.#answer(batch).catch((error: Error) => {
        for (const query of batch) this.#refuse(query, undefined, `cannot read /proc: ${error.message}`);
      });
      if (this.#refused) await sleep(REST_MS);
      this.#refused = false;
    }
    this.#working = false;
  }

  async #answer(batch: readonly Query[]): Promise<void> {
    const yieldIfDue = yielder();
    const owners = await findOwners(batch.map(({ socket }) => socket).filter(isConnected), yieldIfDue);
    const byLink = new Map<string, Query>();
    for (const query of batch) {
      const owner = owners.get(query.socket);
      if (owner && isTrustedUser(owner.uid)) byLink.set(owner.link, query);
      else if (owner) this.#refuse(query, false, `it runs as user ${owner.uid}`);
      else if (!isConnected(query.socket)) query.answer(false);
      else if (++query.attempts < ATTEMPTS) this.#waiting.push(query);
      else this.#refuse(query, undefined, 'the kernel lists no open socket for it');
    }
    const links = new Set(byLink.keys());
    if (links.size > 0) await this.#processes.claim(links, (link) => byLink.get(link)?.answer(true), yieldIfDue);
    const why = `it is in a container, hidden from the hub's user, or none of --trusted-executables=${this.#executables}`;
    if (links.size === 0) return;
    // No process has a socket that was closed meanwhile, even if it was kubelet's.
    this.#refused = true;
    const unclaimed = [...links].map((link) => byLink.get(link) as Query);
    const open = await findOwners(unclaimed.map(({ socket }) => socket).filter(isConnected), yieldIfDue);
    for (const query of unclaimed) {
      if (open.has(query.socket)) this.#refuse(query, false, why);
      else query.answer(false);
    }
  }

  #refuse({ answer }: Query, verdict: false | undefined, why: string): void {
    this.#log.warn({ why }, 'a caller with no token on the plain port is not the node, so it goes on as anonymous');
    if (verdict === false) this.#unserved.note({ address: '127.0.0.1' }, 'failed', 'not-the-node');
    this.#refused = true;
    answer(verdict);
  }
}
