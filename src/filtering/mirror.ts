import { isDeepStrictEqual } from 'node:util';
import { reflect } from '../client/reflector.ts';
import type { Handler } from '../kube/handler.ts';
import { keyOf } from '../kube/objects.ts';
import { StatusError } from '../kube/status.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import type { RawObject } from '../wire/raw-object.ts';

export interface Mirrored<T> {
  /** The list's path, with any selectors. */
  readonly url: string;
  readonly metadataOnly?: boolean;
  readonly signal: AbortSignal;
  /** What to keep of an object, if anything. */
  project(object: RawObject): T | undefined;
  /** After each list and each change, with a map that is the callee's to keep. */
  changed(kept: Map<string, T>): void;
  /** What was kept is missing or will go stale. An outage after a first answer is neither. */
  failed(error: Error): void;
}

/** Keeps a part of each of some objects, read as the node. */
export function mirror<T>(next: Handler, what: Mirrored<T>): void {
  let kept: Map<string, T> | undefined;
  let listed = new Map<string, T>();
  let refused = false;

  function put(into: Map<string, T>, object: RawObject, value: T | undefined): boolean {
    if (value === undefined) return into.size > 0 && into.delete(keyOf(object.meta));
    const key = keyOf(object.meta);
    const differs = !isDeepStrictEqual(into.get(key), value);
    into.set(key, value);
    return differs;
  }

  function publish(state: Map<string, T>): void {
    kept = state;
    refused = false;
    if (!what.signal.aborted) what.changed(new Map(state));
  }

  const accept = contentTypeOf('protobuf');
  const handle: Handler = (request) => {
    if (!what.metadataOnly) return next(request);
    const form = request.verb === 'list' ? 'PartialObjectMetadataList' : 'PartialObjectMetadata';
    return next({ ...request, headers: { ...request.headers, accept: `${accept};as=${form};g=meta.k8s.io;v=v1` } });
  };
  void reflect(
    handle,
    { url: what.url, accept, signal: what.signal },
    {
      listing: () => {
        listed = new Map();
      },
      items: (batch) => {
        for (const object of batch) put(listed, object, what.project(object));
      },
      listed: () => publish(listed),
      events: (batch) => {
        let differs = refused;
        for (const { type, object } of batch) {
          if (type === 'BOOKMARK') continue;
          differs = put(listed, object, type === 'DELETED' ? undefined : what.project(object)) || differs;
        }
        if (differs) publish(listed);
      },
      failed: (error) => {
        refused ||= error instanceof StatusError && error.status.code === 403;
        if (refused || !kept) what.failed(error);
      },
    },
  );
}
