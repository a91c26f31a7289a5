import type { Principals } from '../auth/principals.ts';
import type { Clock } from '../base/clock.ts';
import type { ApiRequest, Handler } from '../kube/handler.ts';
import { LEASES } from '../kube/lease.ts';
import { reviewAccess } from '../kube/permission.ts';
import { same } from '../wire/plain.ts';
import type { Place } from './arbitrate.ts';
import { type LeaseRecord, type LeaseVerb, type Rights, VERBS } from './record.ts';

const MAX_CALLERS = 32;
/** How long a change of roles can go unnoticed, for a verb that the caller does not use. */
const REVIEW_EVERY_MS = 60_000;
const NO_RIGHTS: Rights = { allowed: [], refused: [] };

export interface CallersParts {
  readonly principals: Principals;
  readonly server: Handler;
  readonly clock: Clock;
}

/** Who may do what with one Lease offline: exactly what the server last allowed them. */
export class Callers {
  readonly #place: Place;
  readonly #parts: CallersParts;
  readonly #record: () => LeaseRecord;
  readonly #save: (change: Partial<LeaseRecord>) => void;
  /** Each principal's latest round of access reviews. */
  readonly #reviews = new Map<string, { readonly at: number }>();

  constructor(
    place: Place,
    parts: CallersParts,
    record: () => LeaseRecord,
    save: (change: Partial<LeaseRecord>) => void,
  ) {
    this.#place = place;
    this.#parts = parts;
    this.#record = record;
    this.#save = save;
  }

  /** How many principals could hold the Lease offline. */
  get candidates(): number {
    return Object.values(this.#record().rights).filter(({ allowed }) => allowed.includes('update')).length;
  }

  allow(request: ApiRequest): boolean {
    const owner = this.#parts.principals.known(request)?.owner;
    return owner !== undefined && this.#rightsOf(owner).allowed.includes(request.verb as LeaseVerb);
  }

  /** Takes note of the status with which the server answered a request. Never rejects. */
  async answered(request: ApiRequest, status: number): Promise<void> {
    const verb = VERBS.find((it) => it === request.verb);
    const succeeded = status < 300 || (status === 404 && verb === 'get');
    if (!verb || !(succeeded || status === 403)) return;
    const { principals } = this.#parts;
    const owner = (principals.known(request) ?? (await principals.identify(request)))?.owner;
    if (owner === undefined) return;
    const rights = this.#rightsOf(owner);
    if (succeeded) {
      const allowed = VERBS.filter((it) => it === verb || rights.allowed.includes(it));
      this.#set(owner, { allowed, refused: rights.refused.filter((it) => it !== verb) });
      await this.#review(owner, request);
    } else if (rights !== NO_RIGHTS) {
      // A role that is taken away takes all its verbs with it, so the others have to be shown again.
      this.#reviews.delete(owner);
      this.#set(owner, { allowed: [], refused: VERBS.filter((it) => it === verb || rights.refused.includes(it)) });
    }
  }

  /** A standby only reads, and a leader only updates. The caller's own access reviews tell what else it may do. */
  async #review(owner: string, { caller, verb: used }: ApiRequest): Promise<void> {
    const { server, clock } = this.#parts;
    const last = this.#reviews.get(owner);
    if (last && clock.now() - last.at < REVIEW_EVERY_MS) return;
    const round = { at: clock.now() };
    this.#reviews.set(owner, round);
    const { namespace, name } = this.#place;
    const asked = VERBS.filter((verb) => verb !== used && !this.#rightsOf(owner).refused.includes(verb));
    const verdicts = await Promise.all(
      asked.map((verb) => {
        // The server authorises a create before it knows the name.
        const resourceAttributes = { ...LEASES, verb, namespace, name: verb === 'create' ? undefined : name };
        return reviewAccess(server, { resourceAttributes }, caller);
      }),
    ).catch(() => undefined);
    // A refusal that came meanwhile is the later word.
    if (this.#reviews.get(owner) !== round) return;
    if (!verdicts) return void this.#reviews.delete(owner);
    const { allowed, refused } = this.#rightsOf(owner);
    this.#set(owner, { allowed: VERBS.filter((it) => verdicts[asked.indexOf(it)] ?? allowed.includes(it)), refused });
  }

  #rightsOf(owner: string): Rights {
    return this.#record().rights[owner] ?? NO_RIGHTS;
  }

  #set(owner: string, rights: Rights): void {
    if (same(rights, this.#rightsOf(owner))) return;
    const others = Object.entries(this.#record().rights).filter(([other]) => other !== owner);
    if (others.length >= MAX_CALLERS) {
      // Readers go first, so that they cannot crowd out a leader.
      const reader = others.findIndex(([, { allowed }]) => !allowed.includes('update'));
      for (const [evicted] of others.splice(Math.max(0, reader), 1)) this.#reviews.delete(evicted);
    }
    this.#save({ rights: Object.fromEntries([...others, [owner, rights]]) });
  }
}
