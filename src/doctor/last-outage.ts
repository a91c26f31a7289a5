import { type Clock, timestamp } from '../base/clock.ts';
import type { PastOutage } from '../fleet/hub-report.ts';
import type { Link } from '../kube/handler.ts';
import type { Records, Tables } from '../store/table.ts';

/** A blip is not worth a write that every watcher of Nodes receives. */
const SHORTEST_MS = 10_000;

/** Remembers the node's last outage, also where the hub or the node restarts in the middle of it. */
export class LastOutage {
  readonly close: () => void;
  /** Dates: `down` while an outage lasts, and `from` and `to` of the last one that has ended. */
  readonly #dates: Records<number>;
  readonly #link: Link;
  #upSince: number;

  constructor(tables: Tables, link: Link, clock: Clock) {
    this.#dates = tables.table('last-outage');
    this.#link = link;
    this.#upSince = clock.date();
    const follow = (online: boolean): void => {
      if (online) {
        this.#upSince = clock.date();
        this.#end();
      } else if (!this.#dates.has('down')) this.#dates.set('down', clock.date());
    };
    this.close = link.onChange(follow);
    // A new link counts as up until it is found to be down, so that ends nothing yet.
    if (!link.online) follow(false);
  }

  /** Call it only once the link has had time to find out whether it is up. */
  get(): PastOutage | undefined {
    if (this.#link.online) this.#end();
    const [from, to] = [this.#dates.get('from'), this.#dates.get('to')];
    return from === undefined || to === undefined ? undefined : { from: timestamp(from), to: timestamp(to) };
  }

  #end(): void {
    const down = this.#dates.get('down');
    this.#dates.delete('down');
    if (down !== undefined && this.#upSince - down >= SHORTEST_MS)
      this.#dates.set('from', down).set('to', this.#upSince);
  }
}
