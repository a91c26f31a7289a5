import { isDeepStrictEqual } from 'node:util';
import type { Clock } from '../base/clock.ts';
import type { Handler } from '../kube/handler.ts';
import { storageKey } from '../kube/query.ts';
import { contentTypeOf, type Encoding } from '../wire/encoding.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { reflect } from './reflector.ts';

/** A way to the API as the process itself. Whatever uses it stops when the signal aborts. */
export interface ApiClient {
  readonly handle: Handler;
  readonly clock: Clock;
  readonly signal: AbortSignal;
}

export interface InformerOptions<T> {
  /** The list's path, with any selectors. */
  readonly url: string;
  /** Protobuf, unless given. */
  readonly encoding?: Encoding;
  readonly metadataOnly?: boolean;
  /** The little that is kept of an object; undefined for one of no interest. */
  read(object: RawObject): T | undefined;
  /** After each list, each change and each recovery. `before` has the former values of the keys that changed. */
  changed(items: ReadonlyMap<string, T>, before: ReadonlyMap<string, T | undefined>): void;
  /** It will be tried again. */
  failed(error: Error, listed: boolean): void;
}

/** A collection, kept up to date in memory by `namespace/name`, or by `name` alone. */
export class Informer<T> {
  items = new Map<string, T>();
  listed = false;

  constructor({ handle, clock, signal }: ApiClient, options: InformerOptions<T>) {
    const { url, encoding = 'protobuf', metadataOnly, read } = options;
    const accept = contentTypeOf(encoding);
    let listing = new Map<string, T>();
    let failing = false;
    const announce = (before: Map<string, T | undefined>, always: boolean): void => {
      for (const [key, was] of before) if (isDeepStrictEqual(was, this.items.get(key))) before.delete(key);
      if ((always || before.size > 0) && !signal.aborted) options.changed(this.items, before);
      failing = false;
    };
    const asMetadata: Handler = (request) => {
      const form = request.verb === 'list' ? 'PartialObjectMetadataList' : 'PartialObjectMetadata';
      return handle({ ...request, headers: { ...request.headers, accept: `${accept};as=${form};g=meta.k8s.io;v=v1` } });
    };
    const what = { url, accept, signal, clock };
    void reflect(metadataOnly ? asMetadata : handle, what, {
      listing: () => listing.clear(),
      items: (batch) => {
        for (const object of batch) put(listing, object, read(object));
      },
      listed: () => {
        const old = this.items;
        [this.items, listing, this.listed] = [listing, new Map(), true];
        announce(new Map([...old.keys(), ...this.items.keys()].map((key) => [key, old.get(key)])), true);
      },
      events: (batch) => {
        const before = new Map<string, T | undefined>();
        for (const { type, object } of batch) {
          if (type === 'BOOKMARK') continue;
          const key = storageKey(object.meta);
          if (!before.has(key)) before.set(key, this.items.get(key));
          put(this.items, object, type === 'DELETED' ? undefined : read(object));
        }
        announce(before, failing);
      },
      failed: (error) => {
        failing = true;
        options.failed(error, this.listed);
      },
    });
  }
}

function put<T>(items: Map<string, T>, object: RawObject, value: T | undefined): void {
  if (value !== undefined) items.set(storageKey(object.meta), value);
  else if (items.size > 0) items.delete(storageKey(object.meta));
}
