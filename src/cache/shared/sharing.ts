import type { Permissions } from '../../auth/permissions.ts';
import type { Principal } from '../../auth/principal.ts';
import type { Principals } from '../../auth/principals.ts';
import { aheadOfServer } from '../../client/relist.ts';
import { type ApiRequest, type ApiResponse, header } from '../../kube/handler.ts';
import { HUB_AGENT } from '../../kube/own-request.ts';
import { qualifiedName, type Resource } from '../../kube/request.ts';
import { UnreachableError } from '../../kube/status.ts';
import type { Encoding } from '../../wire/encoding.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { expiredEvent, watchResponse } from '../../wire/watch.ts';
import type { Observations } from '../observe/observations.ts';
import { Cursor } from '../read/cursor.ts';
import { listFrom, reaches, select, selected } from '../read/list.ts';
import { type VersionMatch, versionMatchOf } from '../read/version-match.ts';
import { contentOf, type RoutedResponse, type View } from '../views/view.ts';
import { acceptedBy, type Form, formOf, isKeptRead, SHARED_AGENT } from '../views/view-key.ts';
import type { Grants } from './grants.ts';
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

/** What decides who may read, and remembers it. */
export interface Access {
  readonly principals: Principals;
  readonly grants: Grants;
  readonly permissions: Permissions;
  readonly observations: Observations;
}

interface Reading {
  /** The hub asks, for a filter's input. */
  readonly own: boolean;
  readonly request: ApiRequest;
  readonly versionMatch: VersionMatch;
  readonly form: Form;
  readonly encoding: Encoding;
}

/** Serves lists and watches of some resources from views that the node follows. Whatever it cannot serve passes through. */
export class Sharing {
  readonly #context: SharingContext;
  readonly #access: Access;
  readonly #resources: ReadonlySet<string>;
  readonly #shared = new Map<string, SharedView>();

  constructor(resources: readonly Resource[], context: SharingContext, access: Access) {
    this.#context = context;
    this.#access = access;
    this.#resources = new Set(resources.map(nameOf));
  }

  /** The answer from a shared view, or why there is none. It rejects only if the reader has left. */
  serve(request: ApiRequest): Bypass | Promise<RoutedResponse | Bypass> {
    const reading = this.#reading(request);
    if (typeof reading === 'string') return reading;
    return this.#serve(reading).catch((error: Error) => {
      request.signal.throwIfAborted();
      if (error instanceof UnreachableError) return 'view not in step';
      this.#context.log.warn({ problem: error.message }, 'a shared view failed a read, which goes to the server');
      return 'error';
    });
  }

  shares(resource: Resource): boolean {
    return this.#resources.has(nameOf(resource));
  }

  /** For another hub, whose permission the caller has checked. It never goes to the server instead. */
  async serveFollower(request: ApiRequest): Promise<ApiResponse | 'too old' | undefined> {
    const versionMatch = versionMatchOf(request);
    const encoding = acceptedBy(request)[0]?.encoding;
    const resumes = request.verb === 'list' || versionMatch?.at === 'after';
    if (!versionMatch || !encoding || !resumes || !this.shares(request.query)) return undefined;
    const reading = { request, versionMatch, form: 'objects', encoding, own: false } as const;
    const routed = await this.#read(reading, undefined).catch(() => 'error');
    if (typeof routed !== 'string') return routed.response;
    const view = this.#shared.get(keyOf(request.query, encoding))?.live;
    const tooOld =
      view && versionMatch.at === 'after' && contentOf(view)?.firstAfter(versionMatch.version) === undefined;
    return tooOld ? 'too old' : undefined;
  }

  /**
   * For an offline watch of this view. If it is a shared one that a leader could fill, it is kept going until the
   * returned function is called.
   */
  readonly keepFilling = ({ head: { subject } }: View): (() => void) | undefined => {
    const { agent, scope, encoding } = subject;
    if (agent !== SHARED_AGENT || !encoding || !this.shares(scope) || !this.#context.sources?.hasLeaders)
      return undefined;
    const shared = this.#open(scope, encoding);
    shared.readers++;
    return (): void => void shared.readers--;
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

  #reading(request: ApiRequest): Reading | Bypass {
    const { verb, target, caller } = request;
    if ((verb !== 'list' && verb !== 'watch') || !target || !this.shares(target)) return 'not shared';
    if (caller.kind === 'anonymous' || request.impersonating) return 'not authorised';
    if (!this.#context.link.online) return 'view not in step';
    const [range] = acceptedBy(request);
    const form = formOf(request, range);
    const { query } = request;
    let versionMatch = versionMatchOf(request);
    const indented = request.options.pretty || WANTS_PRETTY.test(header(request.headers, 'user-agent'));
    if (!versionMatch || !range?.encoding || form === 'document' || (indented && range.encoding === 'json'))
      return 'only the server can tell';
    if (!isKeptRead(request) || !matcher(query, query)) return 'only the server can tell';
    const own = caller.kind === 'node' && request.agent === HUB_AGENT;
    if (versionMatch.at === 'latest') {
      // The filters' inputs follow their lists with a watch, so any state will do.
      if (own) versionMatch = { at: 'any' };
      // Proving that the view is current would take longer than asking for so little.
      else if (verb === 'list' && (query.namespace !== '' || query.name !== '')) return 'cheaper to ask';
    }
    return { request, versionMatch, form, encoding: range.encoding, own };
  }

  async #serve(reading: Reading): Promise<RoutedResponse | Bypass> {
    const { request, form } = reading;
    const { principals, permissions, grants } = this.#access;
    if (this.#shared.get(keyOf(request.query, reading.encoding))?.refused) return 'not shared';
    const [allowed, principal] = await Promise.all([
      permissions.allow(request, request.query),
      principals.identify(request),
    ]);
    if (!allowed) return 'not authorised';
    const routed = await this.#read(reading, principal);
    if (principal && typeof routed !== 'string' && routed.view) grants.give(request, principal, routed.view, form);
    return routed;
  }

  #open(resource: Resource, encoding: Encoding): SharedView {
    const key = keyOf(resource, encoding);
    const shared = this.#shared.get(key) ?? new SharedView(this.#context, resource, encoding);
    this.#shared.set(key, shared);
    return shared;
  }

  async #read(reading: Reading, principal: Principal | undefined): Promise<RoutedResponse | Bypass> {
    const { request, versionMatch, form, encoding, own } = reading;
    const { query } = request;
    const { observations } = this.#access;
    const shared = this.#open(query, encoding);

    const present = !own && (versionMatch.at === 'any' || versionMatch.at === 'notBefore');
    shared.readers++;
    try {
      if (versionMatch.at !== 'latest') await shared.settled(request.signal);
      else if (!(await shared.catchUp(request.signal))) return 'view not in step';
      if (present && !(await shared.isCurrent())) return 'view not in step';
      if (versionMatch.at === 'after' && (await shared.isForeign(versionMatch.version, request.signal))) {
        return { response: watchResponse(encoding, [expiredEvent(encoding, aheadOfServer(versionMatch.version))]) };
      }
    } finally {
      shared.readers--;
      shared.idleSeconds = 0;
    }
    const view = shared.live;
    const content = view && contentOf(view);
    if (!content) return 'view not in step';
    const { head } = view;
    const selection = select(head, query, form);
    if (!selection) return 'view not in step';
    const objects = (): RawObject[] => selected(content, selection);
    if (present && principal && observations.contradicting(principal.owner, head, query, objects).length > 0)
      return 'view not in step';
    const state = { content, version: head.resourceVersion };
    const watches = request.verb === 'watch' && (versionMatch.at === 'after' || reaches(state.version, versionMatch));
    const cursor = watches && Cursor.open(state, selection, versionMatch, request);
    const response = cursor
      ? watchResponse(encoding, sharedWatch(shared, view, content, cursor, request))
      : request.verb === 'list' && listFrom(state, selection, versionMatch, request);
    return response ? { response, view } : 'view not in step';
  }
}

function keyOf(resource: Resource, encoding: Encoding): string {
  return `${nameOf(resource)} ${encoding}`;
}

function nameOf({ group, version, resource }: Resource): string {
  return `${group}/${version}/${resource}`;
}
