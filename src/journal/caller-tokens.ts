import type { TokenRequest } from 'kubernetes-types/authentication/v1.d.ts';
import type { Principal } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Target } from '../kube/request.ts';
import type { Store, Table } from '../store/store.ts';

const MAX_TOKENS = 256;
const MAX_TOKENS_PER_CALLER = 16;
/** The caller chooses the audiences, which are in the token too. */
const MAX_CHARS = 8 << 10;

/** The server's reply to a token request. */
export interface Issued {
  /** By the server's clock. */
  readonly at: number;
  readonly answer: TokenRequest;
}

/** Its fields are part of the store's format. */
interface Kept extends Issued {
  readonly owner: string;
  /** The uid of the caller's pod, if it has one. */
  readonly pod?: string;
  /** `NAMESPACE/NAME` of the account that the token is for. */
  readonly account: string;
}

/** The last token that each caller but the node got for each of its requests, such as calico-node for its CNI program. */
export class CallerTokens {
  readonly #kept: Table<Kept>;
  readonly #principals: Principals;

  constructor(store: Store, principals: Principals) {
    this.#kept = store.table('caller-tokens');
    this.#principals = principals;
    principals.pods.onChange(() =>
      this.#drop(({ pod, answer }) =>
        pod === undefined
          ? Date.parse(answer.status?.expirationTimestamp ?? '') <= principals.serverClock.now()
          : !principals.pods.has(pod),
      ),
    );
  }

  get size(): number {
    return this.#kept.size;
  }

  get({ owner }: Principal, target: Target, asked: TokenRequest): Issued | undefined {
    return this.#kept.get(keyOf(owner, target, asked));
  }

  hasAny({ owner }: Principal, target: Target): boolean {
    return [...this.#kept.values()].some((it) => it.owner === owner && it.account === accountOf(target));
  }

  /** Returns whether it is kept. At a limit the caller's own oldest goes, or one of a caller with no pod. */
  keep({ owner, pod }: Principal, target: Target, asked: TokenRequest, answer: TokenRequest): boolean {
    const key = keyOf(owner, target, asked);
    this.#drop((it) => it === this.#kept.get(key));
    if (key.length + JSON.stringify(answer).length > MAX_CHARS) return false;
    const all = [...this.#kept.values()].sort((a, b) => a.at - b.at);
    const own = all.filter((it) => it.owner === owner);
    if (own.length >= MAX_TOKENS_PER_CALLER || all.length >= MAX_TOKENS) {
      const oldest = own[0] ?? all.find((it) => it.pod === undefined);
      if (!oldest) return false;
      this.#drop((it) => it === oldest);
    }
    // The server's clock is known only to the second, and may seem to step back.
    const at = Math.max(this.#principals.serverClock.now(), (all.at(-1)?.at ?? 0) + 1);
    this.#kept.set(key, { owner, pod, account: accountOf(target), at, answer });
    return true;
  }

  /** The server has refused this caller a token for this account. RBAC does not look at what else it asked for. */
  refused({ owner }: Principal, target: Target): void {
    this.#drop((it) => it.owner === owner && it.account === accountOf(target));
  }

  #drop(goes: (kept: Kept) => boolean): void {
    for (const [key, kept] of this.#kept) {
      if (!goes(kept)) continue;
      this.#kept.delete(key);
      this.#principals.superseded(`Bearer ${kept.answer.status?.token}`);
    }
  }
}

function accountOf({ namespace, name }: Target): string {
  return `${namespace}/${name}`;
}

/** Equal in JSON and in protobuf, which writes out empty fields. */
function keyOf(owner: string, target: Target, { spec }: Partial<TokenRequest>): string {
  const { kind, name, uid } = spec?.boundObjectRef ?? {};
  const bound = [kind, name, uid].map((it) => it ?? '');
  return JSON.stringify([owner, accountOf(target), spec?.audiences ?? [], spec?.expirationSeconds ?? 0, bound]);
}
