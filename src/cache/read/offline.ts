import type { Clock } from '../../base/clock.ts';
import { type ApiRequest, type ApiResponse, type Handler, type Link, statusResponse } from '../../kube/handler.ts';
import { covers, storageKey } from '../../kube/query.ts';
import { type Query, qualifiedName } from '../../kube/request.ts';
import { failure } from '../../kube/status.ts';
import type { Cached } from '../../pods/references.ts';
import { contentTypeOf, type MediaRange } from '../../wire/encoding.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { watchResponse } from '../../wire/watch.ts';
import type { Observation } from '../observe/observation.ts';
import type { Observations } from '../observe/observations.ts';
import type { PodList } from '../views/pod-list.ts';
import { contentOf, isConflict, isMissingResource, isStale, type RoutedResponse, type View } from '../views/view.ts';
import {
  acceptedBy,
  createdBy,
  documentKey,
  type Form,
  formOf,
  isHubsOwn,
  isKubelet,
  isVital,
  KUBELET,
} from '../views/view-key.ts';
import type { Views } from '../views/views.ts';
import type { WatchCache } from '../views/watch-cache.ts';
import { Cursor, expired } from './cursor.ts';
import { readDocument } from './document.ts';
import { listFrom, reaches, select, selected } from './list.ts';
import { offlineWatch } from './offline-watch.ts';
import { isBootList, overlaid, overlayOf } from './overlay.ts';
import { type VersionMatch, versionMatchOf } from './version-match.ts';

/** The names for which the hub can write the server's own 404. The server refuses or escapes others. */
const PLAIN_NAME = /^[\w.:@+=, -]*$/;

/** A view that may answer. `holder` has the objects: the view itself, or the shared view that it reads. */
interface Candidate {
  readonly view: View;
  readonly holder: View;
  readonly range: MediaRange;
  readonly form: Form;
}

interface Asked {
  readonly request: ApiRequest;
  readonly query: Query;
  readonly versionMatch: VersionMatch;
  readonly owner: string;
  readonly agent: string;
  readonly resume: Handler | undefined;
}

/** The answer from a view; `unknown` where the next view may have one; `unsafe` where no view may answer. */
type Verdict = ApiResponse | 'unknown' | 'unsafe';

export interface OfflineParts {
  readonly views: Views;
  readonly observations: Observations;
  readonly podList: PodList;
  readonly link: Link;
  readonly clock: Clock;
  /** Keeps filling the view from a leader, if there is one, until the returned function is called. */
  readonly keepFilling?: (view: View) => (() => void) | undefined;
}

/** Answers reads from views, where the answer is certain. */
export class Offline {
  readonly #parts: OfflineParts;

  constructor(parts: OfflineParts) {
    this.#parts = parts;
  }

  /** Answers a get or a list as kubelet would be answered. */
  readonly cached: Cached = async (request) => (await this.answer(request, KUBELET.owner, () => true))?.response;

  /** From the principal's views under any agent that `isCached` admits. A watch goes on with `resume`. */
  async answer(
    request: ApiRequest,
    owner: string,
    isCached: (agent: string) => boolean,
    resume?: Handler,
  ): Promise<RoutedResponse | undefined> {
    const { views, podList } = this.#parts;
    const versionMatch = versionMatchOf(request);
    if (!versionMatch) return undefined;
    const asked = { request, versionMatch, query: request.query, owner, agent: request.agent, resume };
    /** Newer views that lack the object of a get. */
    const lacking: Query[] = [];
    for (const candidate of this.#candidates(asked, isCached)) {
      const { view, holder } = candidate;
      const covered = covers(view.head.subject.scope, asked.query);
      if (!covered && (request.verb !== 'get' || isStale(view))) continue;
      const content = isStale(view) ? undefined : (await views.content(holder)) && contentOf(holder);
      if (!content) return undefined;
      const newer = this.#contradicting(asked, candidate, content);
      if (newer.length > 0 && !asksForBootList(asked, holder)) continue;
      let verdict: Verdict;
      if (holder.head.reply) verdict = { ...holder.head.reply, body: (content.get('') as RawObject).bytes };
      else if (request.verb === 'get') verdict = this.#get(asked, candidate, content, lacking);
      else {
        const overlay = newer.length > 0 && (await overlayOf(views, holder.head.subject, newer));
        if (!(await podList.isSafe(holder, content)) || contentOf(holder) !== content) return undefined;
        verdict = this.#collection(asked, candidate, overlay ? overlaid(content, overlay) : content);
      }
      if (verdict === 'unsafe') return undefined;
      if (verdict === 'unknown') continue;
      return this.#hit(request, verdict, view, holder);
    }
    return undefined;
  }

  /** The server's last answer to this create, if that was a 409 and the principal has not seen the object go since. */
  async conflict(
    request: ApiRequest,
    owner: string,
    isCached: (agent: string) => boolean,
  ): Promise<RoutedResponse | undefined> {
    const { views, observations } = this.#parts;
    const query = createdBy(request);
    if (!query) return undefined;
    const wanted = documentKey(request);
    const view = views.index
      .near({ owner }, query)
      .find(({ head }) => isConflict(head) && head.subject.request === wanted && isCached(head.subject.agent));
    const body = view && (await views.content(view))?.get('')?.bytes;
    if (!body || !view.head.reply) return undefined;
    const newer = observations.contradicting(owner, view.head, query, () => undefined);
    if (newer.some(({ state }) => state !== 'present')) return undefined;
    return this.#hit(request, { ...view.head.reply, body }, view, view);
  }

  #hit(request: ApiRequest, response: ApiResponse, view: View, holder: View): RoutedResponse {
    const { views, clock } = this.#parts;
    if (!request.rehearsal) for (const used of [view, holder]) views.use(used);
    const age = String(Math.max(0, Math.floor((clock.date() - holder.head.confirmedAt) / 1000)));
    const headers = { ...response.headers, 'cache-status': 'outpost; hit', age };
    return { response: { ...response, headers }, view: holder };
  }

  /** The most recently confirmed first. Among those of one state, the Accept header decides. */
  #candidates(asked: Asked, isCached: (agent: string) => boolean): Candidate[] {
    const { views } = this.#parts;
    const { request, query } = asked;
    const ranges = acceptedBy(request);
    const near = views.index.near(asked, query).filter(({ head }) => isCached(head.subject.agent));
    const all: Candidate[] = [];
    for (const range of ranges) {
      const form = formOf(request, range);
      for (const view of form === 'document' ? [] : near) {
        const { subject } = view.head;
        const holder = views.index.holderOf(view);
        const fits = subject.encoding === range.encoding && (subject.form === form || subject.form === 'objects');
        const sameGet = request.verb === 'get' && subject.scope.namespace === query.namespace;
        if (holder && fits && (subject.verb === 'list' || sameGet)) all.push({ view, holder, range, form });
      }
    }
    const candidates = ownFirst(asked, all).sort(byRecency);
    const [range] = ranges;
    const wantsDocument =
      range && request.verb !== 'watch' && (candidates.length === 0 || formOf(request, range) === 'document');
    const wanted = wantsDocument && documentKey(request);
    const documents = near.filter(({ head }) => head.subject.request === wanted);
    if (!range || documents.length === 0) return candidates;
    // A Table that was read is a better answer than the plain objects that kubectl also accepts.
    return documents.map((view): Candidate => ({ view, holder: view, range, form: 'document' })).sort(byRecency);
  }

  /** What the principal has seen that an answer from this view would contradict. */
  #contradicting(asked: Asked, { holder, form }: Candidate, content: WatchCache): Observation[] {
    const { request, query, versionMatch, owner } = asked;
    const { head } = holder;
    const past = versionMatch.at === 'exactly' || versionMatch.at === 'after';
    if (past || isHubsOwn(asked) || head.reply?.status === 403 || isMissingResource(head)) return [];
    return this.#parts.observations.contradicting(owner, head, query, () => {
      if (head.reply?.status === 200) {
        return readDocument({ ...head.reply, body: (content.get('') as RawObject).bytes }).objects;
      }
      if (head.reply) return [];
      if (request.verb === 'get') return [content.get(storageKey(query)) ?? []].flat();
      return selected(content, select(head, query, form));
    });
  }

  #get(
    { query, versionMatch }: Asked,
    { view, holder, form }: Candidate,
    content: WatchCache,
    lacking: Query[],
  ): Verdict {
    const granted = view.head.subject.scope;
    const selection = select(holder.head, granted, form);
    const key = storageKey(query);
    const found = content.get(key);
    if (!selection || !reaches(holder.head.resourceVersion, versionMatch)) return 'unknown';
    if (found && selection.includes(key, found)) {
      // If a newer view should have the object and does not, it has since been deleted or changed.
      if (lacking.some((newer) => matcher(query, newer)?.(found) !== false)) return 'unsafe';
      const headers = { 'content-type': contentTypeOf(selection.encoding) };
      return { status: 200, headers, body: selection.shape(found).standalone() };
    }
    const fits = PLAIN_NAME.test(query.name) && fitsNamespacing(query, content, true);
    if (view.head.subject.verb === 'list' && covers(granted, query) && fits) {
      const details = { name: query.name, group: query.group || undefined, kind: query.resource };
      return statusResponse(failure(404, 'NotFound', `${qualifiedName(query)} "${query.name}" not found`, details));
    }
    if (view.head.subject.verb === 'list' && matcher(query, granted)) lacking.push(granted);
    return 'unknown';
  }

  #collection(
    { request, query, versionMatch, owner, agent, resume }: Asked,
    { view, holder, form, range }: Candidate,
    content: WatchCache,
  ): Verdict {
    const { head } = holder;
    const state = { content, version: head.resourceVersion };
    const selection = select(head, query, form);
    if (!selection || !fitsNamespacing(query, content, false)) return 'unknown';
    if (!reaches(state.version, versionMatch)) {
      // The client is ahead. That makes the view stale only if the client got its version from this very query.
      const same =
        view === holder && covers(query, head.subject.scope) && (agent === head.subject.agent || !isVital({ owner }));
      const provable = !head.drifting && !request.rehearsal && !this.#parts.views.isPinned(view);
      if (same && provable) this.#parts.views.markStale(view);
      if (versionMatch.at !== 'after') return 'unsafe';
    }
    if (request.verb === 'list') return listFrom(state, selection, versionMatch, request) ?? 'unknown';
    if (state.version === '') return 'unknown';
    const cursor = Cursor.open(state, selection, versionMatch, request);
    const { encoding } = selection;
    const { link, clock, keepFilling } = this.#parts;
    const fill = (): (() => void) | undefined => (request.rehearsal ? undefined : keepFilling?.(holder));
    if (cursor) return watchResponse(encoding, offlineWatch(cursor, request, range, { link, clock, resume, fill }));
    return watchResponse(encoding, [expired(encoding, request.options.resourceVersion, content.historyFrom)]);
  }
}

/**
 * kubelet and the hub go by their own views where they have any, so that no other program on the node can spoil a
 * boot. Only kubelet's own list of pods is checked against the pods on disk.
 */
function ownFirst(asked: Asked, candidates: Candidate[]): Candidate[] {
  if (!isKubelet(asked) && !isHubsOwn(asked)) return candidates;
  const own = candidates.filter(({ view }) => view.head.subject.agent === asked.agent);
  return own.length > 0 || asked.query.resource === 'pods' ? own : candidates;
}

function asksForBootList(asked: Asked, { head: { subject } }: View): boolean {
  return asked.request.verb !== 'get' && isKubelet(asked) && isBootList(subject) && covers(asked.query, subject.scope);
}

function byRecency({ view: a, holder: x }: Candidate, { view: b, holder: y }: Candidate): number {
  // A remembered 403 comes first: a caller may be allowed to list what it may not get.
  const refusals = Number(b.head.reply?.status === 403) - Number(a.head.reply?.status === 403);
  const same = x.head.resourceVersion === y.head.resourceVersion && x.head.resourceVersion !== '';
  return refusals || (same ? 0 : y.head.sequence - x.head.sequence);
}

/** False for a URL that the server does not have, such as a Node in a namespace or a Pod outside one. */
function fitsNamespacing({ namespace }: Query, content: WatchCache, byName: boolean): boolean {
  const namespaced = content.entries()[0]?.[0].includes('/');
  return namespaced === undefined || (namespace === '' ? !byName || !namespaced : namespaced);
}
