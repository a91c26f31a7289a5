import { type ApiRequest, type ApiResponse, isQueued } from '../../kube/handler.ts';
import { compareVersions, storageKey } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import { frameList, frameWatch, objectIn } from '../../wire/framing.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { endsInitialEvents, readStatus, UnreadableEvent, WatchBody, type WatchEvent } from '../../wire/watch.ts';
import { MAX_READ_BYTES, readDocument } from '../read/document.ts';
import { whenWhole } from '../record/replies.ts';
import type { View } from '../views/view.ts';
import { acceptedBy, formOf } from '../views/view-key.ts';
import { type Fact, fingerprint } from './observation.ts';
import type { Observations } from './observations.ts';

/** The answers of other subresources, such as `log` and `token`, say nothing about their object. */
const TELLING = new Set([
  '',
  'status',
  'scale',
  'eviction',
  'binding',
  'approval',
  'finalize',
  'resize',
  'ephemeralcontainers',
]);
/** Limits on what is noted of one list. Past them the note is coarser, and outdates more views. */
const MAX_KEYS = 1024;
const MAX_NEWER_OBJECTS = 256;
const MAX_LABELS = 256;

/** Notes what an answer tells a principal, as it passes. `from` is the view that gave it, if one did. */
export function observe(
  observations: Observations,
  owner: string,
  request: ApiRequest,
  response: ApiResponse,
  from: View | undefined,
): ApiResponse {
  if (!request.target || !TELLING.has(request.target.subresource)) return response;
  const { query } = request;
  const observer = new Observer(observations, owner, request, query);
  // A view may come about while a watch is open.
  if (request.verb === 'watch' && response.status === 200) return observer.watch(response);
  return observations.matters(owner, query, from) ? observer.answer(response) : response;
}

class Observer {
  readonly #observations: Observations;
  readonly #owner: string;
  readonly #request: ApiRequest;
  readonly #query: Query;

  constructor(observations: Observations, owner: string, request: ApiRequest, query: Query) {
    this.#observations = observations;
    this.#owner = owner;
    this.#request = request;
    this.#query = query;
  }

  answer(response: ApiResponse): ApiResponse {
    const { verb, target, options } = this.#request;
    const { status } = response;
    const subresource = target?.subresource;
    const creates = verb === 'create' && subresource === '';
    if (status === 404 && !creates) this.#about(verb !== 'list' && this.#query.name ? 'gone' : 'unknown');
    else if (status === 409 && creates) return whenWhole(response, MAX_READ_BYTES, (whole) => this.#exists(whole));
    // A conflict, or a patch that does not fit, shows that the object is not as the client thought.
    else if (status === 409 || (status === 422 && !creates && verb !== 'list')) this.#about('unknown');
    else if (status >= 300) return response;
    else if (verb === 'delete' || verb === 'deletecollection' || (verb === 'create' && !creates)) {
      // With finalizers the object is only marked as deleted, but its older copy is outdated either way.
      if (!options.dryRun) this.#about(verb === 'delete' ? 'gone' : 'unknown');
      else if (verb === 'delete') return this.#document(response);
    } else return (verb === 'list' && this.#list(response)) || this.#document(response);
    return response;
  }

  watch(response: ApiResponse): ApiResponse {
    const framed = frameWatch(response);
    if (framed) return { ...framed, body: new WatchBody(framed.body.encoding, this.#events(framed.body.events)) };
    return Buffer.isBuffer(response.body) ? response : { ...response, body: this.#unreadable(response.body) };
  }

  async *#events(batches: AsyncIterable<WatchEvent[]>): AsyncGenerator<WatchEvent[]> {
    let initial = this.#request.options.sendInitialEvents ? this.#listing() : undefined;
    // A variable of the generator would keep the last event in memory while the watch is quiet.
    const note = (event: WatchEvent): void => {
      if (event.type === 'ERROR') event instanceof UnreadableEvent && this.#about('unknown');
      else if (initial && event.object.type.kind === 'Table') {
        // The mark for the end of the initial events is hidden in a row, so the first bookmark stands for it.
        this.#about('unknown', event.object.meta.resourceVersion);
        if (event.type === 'BOOKMARK') initial = undefined;
      } else if (initial && event.type === 'ADDED') initial.add(event.object);
      else if (event.type !== 'BOOKMARK') this.#object(event.object, event.type === 'DELETED');
      else if (initial && endsInitialEvents(event)) {
        initial.end(event.object.meta.resourceVersion, 'whole');
        initial = undefined;
      }
    };
    try {
      for await (const batch of batches) {
        batch.forEach(note);
        yield batch;
      }
    } finally {
      initial?.end('', 'part');
    }
  }

  async *#unreadable(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const chunk of chunks) {
      this.#about('unknown');
      yield chunk;
    }
  }

  #list(response: ApiResponse): ApiResponse | undefined {
    const request = this.#request;
    const framed = formOf(request, acceptedBy(request)[0]) !== 'document' && frameList(response);
    if (!framed) return undefined;
    const listing = this.#listing();
    const body = framed.body.observe({
      items: (batch) => {
        for (const object of batch) listing.add(object);
      },
      end: (head) => listing.end(head.resourceVersion, this.#extentOf(head.continue)),
    });
    return { ...framed, body };
  }

  #extentOf(next: string): Extent {
    return this.#request.options.continue === '' && next !== '' ? 'start' : 'whole';
  }

  /** A list tells of the objects that are newer than a view, and of those that it lacks. */
  #listing(): { add(object: RawObject): void; end(version: string, extent: Extent): void } {
    const oldest = this.#observations.oldestVersion(this.#owner, this.#query);
    const newer: Fact[] = [];
    const keys: number[] = [];
    let lastKey = '';
    let highest = '';
    let labels = 0;
    return {
      add: (object): void => {
        const { resourceVersion } = object.meta;
        if (keys.length <= MAX_KEYS) {
          lastKey = storageKey(object.meta);
          keys.push(fingerprint(lastKey));
        }
        if (compareVersions(resourceVersion, oldest) <= 0) return;
        if (compareVersions(resourceVersion, highest) > 0) highest = resourceVersion;
        if (newer.length > MAX_NEWER_OBJECTS) return;
        // Labels stay in memory until the client has read the list, and one object can have a megabyte of them.
        if (labels <= MAX_LABELS) labels += Object.keys(object.labels).length;
        newer.push(factOf(object, labels <= MAX_LABELS));
      },
      end: (version, extent): void => {
        if (newer.length > MAX_NEWER_OBJECTS) this.#about('unknown', highest);
        else for (const fact of newer) this.#note(fact);
        const { namespace, name, labelSelector, fieldSelector } = this.#query;
        if (extent === 'part' || (name !== '' && keys.length > 0)) return;
        // An object whose key is not noted counts as absent from the list.
        const upTo = extent === 'start' && keys.length <= MAX_KEYS ? lastKey : undefined;
        this.#note({ state: 'listed', namespace, name, labelSelector, fieldSelector, version, keys, upTo });
      },
    };
  }

  #document(response: ApiResponse): ApiResponse {
    if (isQueued(response)) return response;
    return whenWhole(response, MAX_READ_BYTES, (whole) => {
      const { version = '', objects, next = '' } = whole ? readDocument(whole) : {};
      if (!objects) return this.#about('unknown', version);
      const listing = this.#listing();
      for (const object of objects) listing.add(object);
      listing.end(version, this.#request.verb === 'list' ? this.#extentOf(next) : 'part');
    });
  }

  #exists(conflict: (ApiResponse & { body: Buffer }) | undefined): void {
    const name = conflict && objectIn(conflict, (status) => readStatus(status).details?.name);
    if (name) this.#note({ state: 'present', namespace: this.#query.namespace, name, version: '' });
    else this.#about('unknown');
  }

  #object(object: RawObject, deleted: boolean): void {
    const { namespace, name, resourceVersion: version } = object.meta;
    // An event in a watch of Tables holds a Table, which has no name.
    if (name === '') this.#about('unknown', version);
    else if (deleted) this.#note({ state: 'gone', namespace, name, version });
    else this.#observations.note(this.#owner, this.#query, factOf(object, false), object);
  }

  /** Notes a fact about all that the request asked for. */
  #about(state: 'gone' | 'unknown', version = ''): void {
    this.#note({ state, namespace: this.#query.namespace, name: this.#query.name, version });
  }

  #note(fact: Fact): void {
    this.#observations.note(this.#owner, this.#query, fact);
  }
}

/** Where the lack of an object counts: in all of the scope, up to the end of a first page, or nowhere. */
type Extent = 'whole' | 'start' | 'part';

function factOf(object: RawObject, withLabels: boolean): Fact {
  const { namespace, name, resourceVersion: version } = object.meta;
  return { state: 'present', namespace, name, version, labels: withLabels ? object.labels : undefined };
}
