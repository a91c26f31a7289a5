import { type ApiRequest, type ApiResponse, header } from '../../kube/handler.ts';
import { HUB_AGENT } from '../../kube/own-request.ts';
import { qualifiedName, type Resource } from '../../kube/request.ts';
import { UnreachableError } from '../../kube/status.ts';
import type { Encoding } from '../../wire/encoding.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { aheadOfServer } from '../../wire/relist.ts';
import { expiredEvent, watchResponse } from '../../wire/watch.ts';
import type { Identity } from '../callers/callers.ts';
import type { Observations } from '../observing/observations.ts';
import type { Owners } from '../owners.ts';
import { Cursor } from '../reading/cursor.ts';
import { listFrom, reaches } from '../reading/list.ts';
import { type Moment, momentOf } from '../reading/moment.ts';
import { select, selected } from '../reading/selection.ts';
import { type Scope, scopeOf } from '../views/scope.ts';
import { acceptedBy, type Form, formOf, idOf, isKeptRead, type Subject, subjectOf } from '../views/subject.ts';
import type { Answer, View } from '../views/view.ts';
import { GrantReview } from './grant-review.ts';
import type { Permissions } from './permissions.ts';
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

/** Why a read goes to the server. */
export type Bypass =
  'not shared' | 'not authorised' | 'only the server can tell' | 'cheaper to ask' | 'view not in step' | 'error';

/** What is known about those who read. */
export interface Readers {
  readonly owners: Owners;
  readonly permissions: Permissions;
  readonly observations: Observations;
}

interface Reading {
  /** The hub asks, for a filter's input. */
  readonly own: boolean;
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
  readonly #readers: Readers;
  readonly #resources: ReadonlySet<string>;
  readonly #shared = new Map<string, SharedView>();

  constructor(context: SharingContext, readers: Readers, resources: readonly Resource[]) {
    this.#context = context;
    this.#readers = readers;
    this.#resources = new Set(resources.map(nameOf));
    this.grants = new GrantReview(context.views, context.direct);
  }

  /** The answer from a shared view, or why there is none. Only a reader that has left makes it reject. */
  serve(request: ApiRequest): Bypass | Promise<Answer | Bypass> {
    const reading = this.#reading(request);
    if (typeof reading === 'string') return reading;
    return this.#serve(reading).catch((error: Error) => {
      request.signal.throwIfAborted();
      if (error instanceof UnreachableError) return 'view not in step';
      this.#context.log.warn({ problem: error.message }, 'a shared view failed a read, which goes to the server');
      return 'error';
    });
  }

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

  #reading(request: ApiRequest): Reading | Bypass {
    const { verb, target, caller } = request;
    if ((verb !== 'list' && verb !== 'watch') || !target || !this.#resources.has(nameOf(target))) return 'not shared';
    if (caller.kind === 'anonymous' || request.impersonating) return 'not authorised';
    if (!this.#context.link.online) return 'view not in step';
    const [range] = acceptedBy(request);
    const form = formOf(request, range);
    const scope = scopeOf(request);
    let moment = momentOf(request);
    const indented = request.options.pretty || WANTS_PRETTY.test(header(request.headers, 'user-agent'));
    if (!moment || !range?.encoding || form === 'document' || (indented && range.encoding === 'json'))
      return 'only the server can tell';
    if (!isKeptRead(request) || !matcher(scope, scope)) return 'only the server can tell';
    const own = caller.kind === 'node' && request.agent === HUB_AGENT;
    if (moment.at === 'latest') {
      // The filters' inputs follow their lists with a watch, so any state will do.
      if (own) moment = { at: 'any' };
      // Proving that the view is current would take longer than asking for so little.
      else if (verb === 'list' && (scope.namespace !== '' || scope.name !== '')) return 'cheaper to ask';
    }
    return { request, scope, moment, form, encoding: range.encoding, own };
  }

  async #serve(reading: Reading): Promise<Answer | Bypass> {
    const { request, scope, moment, form, encoding, own } = reading;
    const { owners, permissions, observations } = this.#readers;
    const key = `${nameOf(scope)} ${encoding}`;
    if (this.#shared.get(key)?.refused) return 'not shared';
    const [allowed, identity] = await Promise.all([
      permissions.allow(request, scope),
      owners.callers.identify(request),
    ]);
    if (!allowed) return 'not authorised';
    const shared = this.#shared.get(key) ?? new SharedView(this.#context, scope, encoding);
    this.#shared.set(key, shared);

    const present = !own && (moment.at === 'any' || moment.at === 'notBefore');
    shared.readers++;
    try {
      if (moment.at !== 'latest') await shared.settled(request.signal);
      else if (!(await shared.catchUp(request.signal))) return 'view not in step';
      if (present && !(await shared.isCurrent())) return 'view not in step';
      if (moment.at === 'after' && (await shared.isForeign(moment.version, request.signal))) {
        return { response: watchResponse(encoding, [expiredEvent(encoding, aheadOfServer(moment.version))]) };
      }
    } finally {
      shared.readers--;
      shared.idleSeconds = 0;
    }
    const view = shared.live;
    if (!view?.content) return 'view not in step';
    const { head, content } = view;
    const objects = (): RawObject[] => selected(content, select(head, scope, form));
    if (present && identity && observations.contradicting(identity.owner, head, scope, objects).length > 0)
      return 'view not in step';
    const response = this.#answer(reading, shared, view);
    if (!response) return 'view not in step';
    if (identity) this.#grantWhenCached(reading, identity, view);
    return { response, view };
  }

  /** A watch may come to be cached while it is open. */
  #grantWhenCached({ request, scope, form, encoding }: Reading, identity: Identity, view: View): void {
    const { owners } = this.#readers;
    const { verb, signal } = request;
    const grant = (): boolean => {
      const owner = owners.ownerOf(request, identity);
      if (!owner) return false;
      const subject = this.#context.views.catalog.resolve(subjectOf(owner, request, scope, form, encoding));
      this.#grant(subject, view);
      if (verb === 'watch') this.#keepGranted(subject, view, signal);
      return true;
    };
    if (grant() || verb !== 'watch' || signal.aborted) return;
    const stop = owners.onChange(() => grant() && stop());
    signal.addEventListener('abort', stop);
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
    if (request.verb === 'list') return listFrom(state, selection, moment, request);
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
