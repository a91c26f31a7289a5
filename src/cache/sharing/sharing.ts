import { type ApiRequest, type ApiResponse, type Handler, header } from '../../kube/handler.ts';
import { HUB_AGENT } from '../../kube/own-request.ts';
import { qualifiedName, type Resource } from '../../kube/request.ts';
import type { Encoding } from '../../wire/encoding.ts';
import { matcher } from '../../wire/matching.ts';
import { aheadOfServer } from '../../wire/relist.ts';
import { expiredEvent, watchResponse } from '../../wire/watch.ts';
import type { Owners } from '../owners.ts';
import { Cursor } from '../reading/cursor.ts';
import { listFrom, reaches } from '../reading/list.ts';
import { type Moment, momentOf } from '../reading/moment.ts';
import { select } from '../reading/selection.ts';
import { type Scope, scopeOf } from '../views/scope.ts';
import { acceptedBy, type Form, formOf, idOf, isKeptRead, type Subject, subjectOf } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import { GrantReview } from './grant-review.ts';
import { Permissions } from './permissions.ts';
import { SharedView, type SharingContext } from './shared-view.ts';
import { sharedWatch } from './shared-watch.ts';

/** Long enough for a reader to restart. */
const LINGER_SECONDS = 30;
const RETRY_REFUSED_SECONDS = 300;
/** The server indents its JSON for these. */
const WANTS_PRETTY = /^(curl|Wget|Mozilla)/;

export interface SharedReport {
  readonly resource: string;
  readonly encoding: Encoding;
  readonly readers: number;
  readonly problem?: string;
}

interface Reading {
  readonly request: ApiRequest;
  readonly scope: Scope;
  readonly moment: Moment;
  readonly form: Form;
  readonly encoding: Encoding;
}

/** Serves lists and watches of some resources from views that the node follows. Whatever it cannot serve passes through. */
export class Sharing {
  readonly grants: GrantReview;
  readonly #context: SharingContext;
  readonly #owners: Owners;
  readonly #resources: ReadonlySet<string>;
  readonly #permissions: Permissions;
  readonly #shared = new Map<string, SharedView>();

  constructor(context: SharingContext, owners: Owners, resources: readonly Resource[]) {
    this.#context = context;
    this.#owners = owners;
    this.#resources = new Set(resources.map(nameOf));
    this.grants = new GrantReview(context.views, context.direct);
    this.#permissions = new Permissions(context.direct);
  }

  readonly handle: Handler = (request) => {
    const reading = this.#reading(request);
    const { recorded } = this.#context;
    if (!reading) return recorded(request);
    return this.#serve(reading).then(
      (response) => response ?? recorded(request),
      () => recorded(request),
    );
  };

  /** Stops what nobody has read for a while. */
  tick(seconds: number): void {
    for (const [key, shared] of this.#shared) {
      shared.idleSeconds = shared.readers > 0 ? 0 : shared.idleSeconds + seconds;
      if (shared.idleSeconds <= (shared.refused ? RETRY_REFUSED_SECONDS : LINGER_SECONDS)) continue;
      shared.stop();
      this.#shared.delete(key);
    }
  }

  report(): SharedReport[] {
    return [...this.#shared.values()].map(({ resource, encoding, readers, problem }) => {
      return { resource: qualifiedName(resource), encoding, readers, problem };
    });
  }

  close(): void {
    for (const shared of this.#shared.values()) shared.stop();
  }

  #reading(request: ApiRequest): Reading | undefined {
    const { verb, target, caller } = request;
    if ((verb !== 'list' && verb !== 'watch') || !target || !this.#resources.has(nameOf(target))) return undefined;
    if (caller.kind === 'anonymous' || request.impersonating || !this.#context.link.online) return undefined;
    const [range] = acceptedBy(request);
    const form = formOf(request, range);
    const scope = scopeOf(request);
    let moment = momentOf(request);
    if (!moment || !range?.encoding || form === 'document' || !isKeptRead(request) || !matcher(scope, scope))
      return undefined;
    if (
      range.encoding === 'json' &&
      (WANTS_PRETTY.test(header(request.headers, 'user-agent')) || /[?&]pretty=/.test(request.url))
    ) {
      return undefined;
    }
    if (moment.at === 'latest') {
      // The filters' inputs follow their lists with a watch, so any state will do.
      if (caller.kind === 'node' && request.agent === HUB_AGENT) moment = { at: 'any' };
      // Proving that the view is current would take longer than asking for so little.
      else if (verb === 'list' && (scope.namespace !== '' || scope.name !== '')) return undefined;
    }
    return { request, scope, moment, form, encoding: range.encoding };
  }

  async #serve(reading: Reading): Promise<ApiResponse | undefined> {
    const { request, scope, moment, form, encoding } = reading;
    const key = `${nameOf(scope)} ${encoding}`;
    if (this.#shared.get(key)?.refused) return undefined;
    const [allowed, owner] = await Promise.all([
      this.#permissions.allow(request, scope),
      this.#owners.identify(request),
    ]);
    if (!allowed) return undefined;
    const shared = this.#shared.get(key) ?? new SharedView(this.#context, scope, encoding);
    this.#shared.set(key, shared);
    shared.readers++;
    try {
      if (moment.at !== 'latest') await shared.settled(request.signal);
      else if (!(await shared.catchUp(request.signal))) return undefined;
      if (moment.at === 'after' && (await shared.isForeign(moment.version, request.signal))) {
        return watchResponse(encoding, [expiredEvent(encoding, aheadOfServer(moment.version))]);
      }
    } finally {
      shared.readers--;
      shared.idleSeconds = 0;
    }
    const view = shared.live;
    const response = view && this.#answer(reading, shared, view);
    if (!response || !owner) return response;
    const subject = subjectOf(owner, request, scope, form, encoding);
    this.#grant(subject, view);
    if (request.verb === 'watch') this.#keepGranted(subject, view, request.signal);
    return response;
  }

  #answer(
    { request, scope, moment, form, encoding }: Reading,
    shared: SharedView,
    view: View,
  ): ApiResponse | undefined {
    const { content, head } = view;
    const selection = select(head, scope, form);
    if (!content || !selection) return undefined;
    const state = { content, version: head.resourceVersion };
    if (request.verb === 'list') return listFrom(state, selection, moment, request.options.limit);
    const cursor =
      (moment.at === 'after' || reaches(state.version, moment)) && Cursor.open(state, selection, moment, request);
    return cursor ? watchResponse(encoding, sharedWatch(shared, view, content, cursor, request)) : undefined;
  }

  /** Remembers what the reader was allowed, in place of a copy of its own, so that it can read the same offline. */
  #grant(subject: Subject, source: View): void {
    const { views } = this.#context;
    const known = views.catalog.get(idOf(subject));
    if (known?.head.source && !known.head.behind) views.confirm(known);
    else views.listing(subject, views.sequence).commit({ resourceVersion: '', source: source.id });
    this.grants.allowed(idOf(subject));
  }

  /** A list that passes through leaves a copy in place of the grant, which the reader's watch would not keep fresh. */
  #keepGranted(subject: Subject, source: View, signal: AbortSignal): void {
    const { views } = this.#context;
    const id = idOf(subject);
    if (signal.aborted) return;
    const stop = views.watch(id, () => {
      const known = views.catalog.get(id);
      if (known && !known.head.source) this.#grant(subject, source);
    });
    signal.addEventListener('abort', stop);
  }
}

function nameOf({ group, version, resource }: Resource): string {
  return `${group}/${version}/${resource}`;
}
