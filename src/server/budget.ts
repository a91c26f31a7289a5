import { noteReleased } from '../base/runtime-tuning.ts';
import type { Meter } from '../kube/body.ts';

/** A request or a connection of a pod. */
export interface Spender {
  readonly address: string;
  /**
   * Whose it is, among those at one address. `accepted` says that the server has accepted the token.
   * A connection has none.
   */
  readonly token?: string;
  readonly accepted?: boolean;
  /** False for a connection that carries requests: they are cut first, which leaves it idle. */
  readonly cuttable: boolean;
  /** Ends it, and lets go of its memory. */
  cut(): void;
  /** Undefined where it may go on at once. */
  turn?(): Promise<void> | undefined;
}

/** Shared, because a new reason would cost a stack trace for each request. */
export const OVER = new DOMException('nobody waits for this answer any more', 'AbortError');

/** Once this much has been freed, somebody else may hold the most. */
const RANK_EVERY_BYTES = 1 << 20;

/** One spender's part of the budget. */
export class Account implements Meter {
  readonly spender: Spender;
  /** With the things that others hold too. */
  bytes: number;
  readonly #budget: Budget;
  readonly #fixed: number;
  #things: Map<object, number> | undefined;
  #closed = false;

  constructor(budget: Budget, spender: Spender, fixed: number) {
    this.#budget = budget;
    this.spender = spender;
    this.#fixed = fixed;
    this.bytes = fixed;
  }

  hold(thing: object, bytes: number): void {
    const before = this.#things?.get(thing) ?? 0;
    if (this.#closed || bytes === before) return;
    this.#things ??= new Map();
    if (bytes === 0) this.#things.delete(thing);
    else this.#things.set(thing, bytes);
    this.bytes += bytes - before;
    this.#budget.resize(thing, before, bytes);
    if (bytes > before) this.#budget.enforce();
  }

  step(): Promise<void> | undefined {
    if (this.#closed) throw OVER;
    return this.spender.turn?.()?.then(() => (this.#closed ? Promise.reject(OVER) : undefined));
  }

  close(): void {
    if (this.#closed) return;
    for (const thing of this.#things?.keys() ?? []) this.hold(thing, 0);
    this.#closed = true;
    this.#budget.remove(this, this.#fixed);
  }
}

/**
 * All the memory that the hub holds for pods. Nothing waits for room: past the limit, whoever holds the most loses its
 * largest request. The node has no account here.
 */
export class Budget {
  bytes = 0;
  cuts = 0;
  readonly #limit: number;
  /** Oldest first. */
  readonly #accounts = new Set<Account>();
  readonly #things = new Map<object, { bytes: number; holders: number }>();
  #enforcing = false;

  constructor(limit: number) {
    this.#limit = limit;
  }

  /** `fixed` is what the spender costs for as long as it lasts. Call `enforce` once the spender is ready to be cut. */
  open(spender: Spender, fixed: number): Account {
    const account = new Account(this, spender, fixed);
    this.#accounts.add(account);
    this.bytes += fixed;
    return account;
  }

  enforce(): void {
    if (this.bytes > this.#limit && !this.#enforcing) this.enforceAfter(() => {});
  }

  /** For many changes in a row, each of which would otherwise have all accounts ranked. */
  enforceAfter(changes: () => void): void {
    this.#enforcing = true;
    try {
      changes();
      while (this.bytes > this.#limit && this.#cutWorst());
    } finally {
      this.#enforcing = false;
    }
  }

  /** False where nothing can be cut. */
  #cutWorst(): boolean {
    const worst = worstOf([...this.#accounts]);
    const goal = Math.max(this.#limit, this.bytes - RANK_EVERY_BYTES);
    for (const account of worst) {
      this.cuts++;
      account.close();
      account.spender.cut();
      if (this.bytes <= goal) break;
    }
    return worst.length > 0;
  }

  /** For `Account`. A thing that several hold counts once, with the largest size that any of them has stated. */
  resize(thing: object, before: number, after: number): void {
    const entry = this.#things.get(thing) ?? { bytes: 0, holders: 0 };
    entry.holders += Number(after > 0) - Number(before > 0);
    const others = entry.holders - Number(after > 0);
    const bytes = others > 0 ? Math.max(entry.bytes, after) : after;
    this.bytes += bytes - entry.bytes;
    if (bytes < entry.bytes) noteReleased(entry.bytes - bytes);
    entry.bytes = bytes;
    if (entry.holders === 0) this.#things.delete(thing);
    else this.#things.set(thing, entry);
  }

  /** For `Account`. */
  remove(account: Account, fixed: number): void {
    this.#accounts.delete(account);
    this.bytes -= fixed;
    noteReleased(fixed);
  }
}

/**
 * The accounts of whoever holds the most, in the order in which to cut them.
 *
 * By address first, which a pod cannot make up. `hostNetwork` pods share one, so then by token. Tokens that the server
 * has not accepted count as one, or a pod could spread its load over made-up ones and leave kube-proxy the largest.
 */
function worstOf(all: readonly Account[]): Account[] {
  const atAddress = heaviest(all, ({ address }) => address);
  const accepted = new Set<string | undefined>();
  for (const { spender } of atAddress) if (spender.accepted) accepted.add(spender.token);
  const cuttable = atAddress.filter(({ spender }) => spender.cuttable);
  const worst = heaviest(cuttable, ({ token }) => (accepted.has(token) ? token : undefined));
  // Among equals, the oldest idle connection, or the newest request, which can still be told to come back.
  const connections = worst.filter(({ spender }) => spender.token === undefined);
  const requests = worst.filter(({ spender }) => spender.token !== undefined).reverse();
  return [...connections, ...requests].sort((a, b) => b.bytes - a.bytes);
}

/** The accounts of the group that holds the most. */
function heaviest(accounts: readonly Account[], groupOf: (spender: Spender) => string | undefined): Account[] {
  const groups = new Map<string | undefined, { bytes: number; accounts: Account[] }>();
  let most = { bytes: 0, accounts: [] as Account[] };
  for (const account of accounts) {
    const key = groupOf(account.spender);
    let group = groups.get(key);
    if (!group) {
      group = { bytes: 0, accounts: [] };
      groups.set(key, group);
    }
    group.accounts.push(account);
    group.bytes += account.bytes;
    if (group.bytes > most.bytes) most = group;
  }
  return most.accounts;
}
