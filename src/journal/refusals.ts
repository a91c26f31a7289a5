import { userOf } from '../auth/principal.ts';
import type { Store, Table } from '../store/store.ts';
import type { QueueEntry } from './queue.ts';

/** Of each kind, so that a flood of Events hides no other. */
const MAX_REFUSALS = 16;
const MAX_PATH_CHARS = 256;

/** A write that was promised and not delivered. It has neither its body nor the server's message, which may quote it. */
export interface RefusedWrite {
  readonly kind: string;
  readonly user: string;
  readonly method: string;
  readonly path: string;
  /** Of the server's last answer. */
  readonly status: number;
  readonly at: string;
}

/** The latest writes that the server refused in the end. */
export class Refusals {
  readonly #byKind: Table<RefusedWrite[]>;

  constructor(store: Store) {
    this.#byKind = store.table('refused-writes');
  }

  add(kind: string, { owner, letter: { method, event } }: QueueEntry, status: number, date: number): void {
    const path = event.slice(0, MAX_PATH_CHARS);
    const refused = { kind, user: userOf(owner), method, path, status, at: new Date(date).toISOString() };
    this.#byKind.set(kind, [refused, ...(this.#byKind.get(kind) ?? [])].slice(0, MAX_REFUSALS));
  }

  /** The newest first. */
  all(): RefusedWrite[] {
    return [...this.#byKind.values()].flat().sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
  }
}
