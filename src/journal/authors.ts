import { NODE } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Target } from '../kube/request.ts';
import type { Store, Table } from '../store/store.ts';

const MAX_AUTHORS = 512;
const MAX_PLACES_PER_AUTHOR = 256;

/** Where the server has accepted whose Events. An Event for anywhere else might be answered and then refused. */
export class Authors {
  readonly #places: Table<string[]>;
  readonly #principals: Principals;

  constructor(store: Store, principals: Principals) {
    this.#places = store.table('event-authors');
    this.#principals = principals;
  }

  mayQueue(owner: string, target: Target): boolean {
    return owner === NODE.owner || (this.#places.get(owner)?.includes(placeOf(target)) ?? false);
  }

  /** Takes note of the status with which the server answered an Event. */
  answered(owner: string, target: Target, status: number): void {
    if (owner === NODE.owner) return;
    const place = placeOf(target);
    const places = this.#places.get(owner) ?? [];
    if (status === 403 && places.includes(place)) {
      this.#places.set(owner, places.toSpliced(places.indexOf(place), 1));
    } else if (status < 300 && !places.includes(place) && (this.#places.has(owner) || this.#makeRoom())) {
      this.#places.set(owner, [...places, place].slice(-MAX_PLACES_PER_AUTHOR));
    }
  }

  #makeRoom(): boolean {
    if (this.#places.size < MAX_AUTHORS) return true;
    const pods = this.#principals.podOwners();
    const stranger = [...this.#places.keys()].find((owner) => !pods.has(owner));
    if (stranger !== undefined) this.#places.delete(stranger);
    return stranger !== undefined;
  }
}

function placeOf({ group, namespace }: Target): string {
  return `${group}/${namespace}`;
}
