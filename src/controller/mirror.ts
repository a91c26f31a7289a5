import type { Log } from '../base/telemetry.ts';
import { reflect } from '../client/reflector.ts';
import type { Handler } from '../kube/handler.ts';
import type { RawObject } from '../wire/raw-object.ts';

/** What every part of the controller works with. */
export interface Context {
  readonly handle: Handler;
  readonly log: Log;
  readonly signal: AbortSignal;
}

export interface Mirrored<T> {
  readonly url: string;
  readonly accept: string;
  /** The little that is kept of an object; undefined for one of no interest. */
  read(object: RawObject): T | undefined;
  /** These keys have new values, with the ones that they had before. */
  changed(before: Map<string, T | undefined>): void;
}

/** A collection, kept up to date in memory by `namespace/name`, or by `name` alone. */
export class Mirror<T> {
  items = new Map<string, T>();
  listed = false;

  constructor({ handle, log, signal }: Context, { url, accept, read, changed }: Mirrored<T>) {
    let listing = new Map<string, T>();
    let problem: string | undefined;
    const recovered = (): void => {
      if (problem !== undefined) log.info({ url }, 'following the cluster again');
      problem = undefined;
    };
    void reflect(
      handle,
      { url, accept, signal },
      {
        listing: () => listing.clear(),
        items: (batch) => {
          for (const object of batch) put(listing, keyOf(object), read(object));
        },
        listed: () => {
          const before = this.items;
          [this.items, listing] = [listing, new Map()];
          this.listed = true;
          recovered();
          changed(new Map(Array.from(this.items.keys(), (key) => [key, before.get(key)])));
        },
        events: (batch) => {
          const before = new Map<string, T | undefined>();
          for (const { type, object } of batch) {
            if (type === 'BOOKMARK') continue;
            const key = keyOf(object);
            if (!before.has(key)) before.set(key, this.items.get(key));
            put(this.items, key, type === 'DELETED' ? undefined : read(object));
          }
          recovered();
          changed(before);
        },
        failed: ({ message }) => {
          if (problem === undefined) log.warn({ url, problem: message }, 'cannot follow the cluster; trying again');
          problem = message;
        },
      },
    );
  }
}

function keyOf({ meta }: RawObject): string {
  return meta.namespace ? `${meta.namespace}/${meta.name}` : meta.name;
}

function put<T>(items: Map<string, T>, key: string, value: T | undefined): void {
  if (value === undefined) items.delete(key);
  else items.set(key, value);
}
