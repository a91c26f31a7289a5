import { LRUCache } from 'lru-cache';
import type { Clock } from '../base/clock.ts';

const MAX_CLIENTS = 64;

/** Why the hub could not serve a client, in words for `status` and `doctor`. */
export const WHY = {
  'started-before-ca': "it started before it had the hub's CA; restart it",
  'lacks-ca': "it does not trust the hub's CA",
  'client-certificate': 'it logs in with a client certificate',
  'unknown-name': "it asks for a name that the hub's certificate lacks",
  'unknown-process': 'the hub cannot see its process',
  handshake: 'it leaves during or right after the TLS handshake',
  'not-the-node': 'it has no token, and is none of --trusted-executables',
} as const;

export type Reason = keyof typeof WHY;

/** The process is known only for connections that came by the `kubernetes` Service. */
export interface ClientOrigin {
  readonly address: string;
  readonly podUid?: string | undefined;
  readonly pid?: number | undefined;
  readonly executable?: string | undefined;
}

export interface UnservedClient extends ClientOrigin {
  /** A relayed client works while the link is up, but nothing is cached for it. */
  readonly outcome: 'relayed' | 'failed';
  readonly reason: Reason;
  readonly count: number;
  /** Its relayed connections that are open now. */
  readonly open: number;
  readonly last: string;
}

type Entry = { -readonly [Key in keyof UnservedClient]: UnservedClient[Key] };

/** The clients that were last relayed to the server, or that tried the hub and could not use it. */
export class Unserved {
  readonly #entries = new LRUCache<string, Entry>({ max: MAX_CLIENTS });
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** Returns the entry, whose `open` is the caller's to keep. */
  note(client: ClientOrigin, outcome: Entry['outcome'], reason: Reason): { open: number } {
    const { address, podUid, pid, executable } = client;
    const key = `${programOf(client)} ${outcome} ${reason}`;
    const entry = this.#entries.get(key) ?? { address, outcome, reason, count: 0, open: 0, last: '' };
    const last = new Date(this.#clock.date()).toISOString();
    Object.assign(entry, { address, podUid, pid, executable, count: entry.count + 1, last });
    this.#entries.set(key, entry);
    return entry;
  }

  /** Takes back a failure that proved to be none. */
  withdraw(client: ClientOrigin, reason: Reason): void {
    this.#entries.delete(`${programOf(client)} failed ${reason}`);
  }

  /** Newest first. */
  report(): UnservedClient[] {
    return [...this.#entries.values()].map((entry) => ({ ...entry }));
  }
}

/** The same for each run of a program in one pod or on the host. A CNI plugin has a new pid for every call. */
export function programOf({ address, podUid, executable }: ClientOrigin): string {
  return executable ? `${podUid ?? 'host'} ${executable}` : address;
}
