import { NODE } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Target } from '../kube/request.ts';
import type { Store, Table } from '../store/store.ts';
import type { WriteKind } from './kind.ts';
import { tablesOf } from './tables.ts';

const MAX_AUTHORS = 512;
const MAX_SCOPES_PER_AUTHOR = 256;

/** Where the server has accepted whose writes. One for anywhere else might be answered and then refused. */
export class Authors {
  readonly #scopes: Table<string[]>;
  readonly #kind: WriteKind;
  readonly #principals: Principals;

  constructor(kind: WriteKind, store: Store, principals: Principals) {
    this.#scopes = store.table(tablesOf(kind.name).authors);
    this.#kind = kind;
    this.#principals = principals;
  }

  mayQueue(owner: string, target: Target): boolean {
    return this.#mayAlways(owner) || (this.#scopes.get(owner)?.includes(this.#kind.scopeOf(target)) ?? false);
  }

  /** Takes note of the status with which the server answered a write. */
  answered(owner: string, target: Target, status: number): void {
    if (this.#mayAlways(owner)) return;
    const scope = this.#kind.scopeOf(target);
    const scopes = this.#scopes.get(owner) ?? [];
    if (status === 403 && scopes.includes(scope)) {
      this.#scopes.set(owner, scopes.toSpliced(scopes.indexOf(scope), 1));
    } else if (status < 300 && !scopes.includes(scope) && (this.#scopes.has(owner) || this.#makeRoom())) {
      this.#scopes.set(owner, [...scopes, scope].slice(-MAX_SCOPES_PER_AUTHOR));
    }
  }

  #mayAlways(owner: string): boolean {
    return owner === NODE.owner && this.#kind.nodeMayAlways === true;
  }

  #makeRoom(): boolean {
    if (this.#scopes.size < MAX_AUTHORS) return true;
    const pods = this.#principals.podOwners();
    const stranger = [...this.#scopes.keys()].find((owner) => !pods.has(owner));
    if (stranger !== undefined) this.#scopes.delete(stranger);
    return stranger !== undefined;
  }
}
