import type { ApiRequest, ApiResponse } from '../../kube/handler.ts';
import { qualifiedName } from '../../kube/request.ts';
import { failure, statusResponse } from '../../kube/status.ts';
import { contentTypeOf, type MediaRange } from '../../wire/encoding.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { watchResponse } from '../../wire/watch.ts';
import type { Content } from '../views/content.ts';
import { covers, keyOf, type Scope, scopeOf } from '../views/scope.ts';
import { acceptedBy, type Form, formOf, idOf, type Owner, subjectOf } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { Cursor, expired } from './cursor.ts';
import { listFrom, reaches } from './list.ts';
import { type Moment, momentOf } from './moment.ts';
import { offlineWatch, type Uplink } from './offline-watch.ts';
import { select } from './selection.ts';

/** The server refuses some other names outright, and quotes the rest in its own way. */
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
  readonly scope: Scope;
  readonly moment: Moment;
}

/** What a view makes of a question: the answer, that an older view may know, or that none may be trusted. */
type Verdict = ApiResponse | 'unknown' | 'unsafe';

/** Answers reads from views, where the answer is certain. */
export class Offline {
  readonly #views: Views;
  readonly #uplink: Uplink;
  readonly #isSafe: (view: View, content: Content) => Promise<boolean> | boolean;

  constructor(views: Views, uplink: Uplink, isSafe: (view: View, content: Content) => Promise<boolean> | boolean) {
    this.#views = views;
    this.#uplink = uplink;
    this.#isSafe = isSafe;
  }

  async answer(request: ApiRequest, owner: Owner): Promise<ApiResponse | undefined> {
    const moment = momentOf(request);
    if (!moment) return undefined;
    const asked = { request, moment, scope: scopeOf(request) };
    /** Newer views that lack the object of a get. */
    const lacking: Scope[] = [];
    for (const candidate of this.#candidates(asked, owner)) {
      const { view, holder } = candidate;
      const covered = covers(view.head.subject.scope, asked.scope);
      if (!covered && (request.verb !== 'get' || view.head.behind)) continue;
      const content = view.head.behind ? undefined : (await this.#views.content(holder)) && holder.content;
      if (!content) return undefined;
      let verdict: Verdict;
      if (holder.head.reply) verdict = { ...holder.head.reply, body: (content.get('') as RawObject).bytes };
      else if (request.verb === 'get') verdict = this.#get(asked, candidate, content, lacking);
      else if (!(await this.#isSafe(holder, content)) || holder.content !== content) verdict = 'unsafe';
      else verdict = this.#collection(asked, candidate, content);
      if (verdict === 'unsafe') return undefined;
      if (verdict === 'unknown') continue;
      this.#views.use(view);
      this.#views.use(holder);
      const age = String(Math.max(0, Math.floor((Date.now() - holder.head.confirmedAt) / 1000)));
      return { ...verdict, headers: { ...verdict.headers, 'cache-status': 'outpost; hit', age } };
    }
    return undefined;
  }

  /** The most recently confirmed first. Among those of one state, the Accept header decides. */
  #candidates({ request, scope }: Asked, owner: Owner): Candidate[] {
    const { catalog } = this.#views;
    const ranges = acceptedBy(request);
    const near = request.target?.subresource === '' ? catalog.near(owner, scope) : [];
    const candidates: Candidate[] = [];
    for (const range of ranges) {
      const form = formOf(request, range);
      for (const view of form === 'document' ? [] : near) {
        const { subject, source } = view.head;
        const holder = source ? catalog.get(source) : view;
        const fits = subject.encoding === range.encoding && (subject.form === form || subject.form === 'objects');
        const sameGet = request.verb === 'get' && subject.scope.namespace === scope.namespace;
        if (holder && fits && (subject.verb === 'list' || sameGet)) candidates.push({ view, holder, range, form });
      }
    }
    candidates.sort(byRecency);
    const [range] = ranges;
    const wantsDocument =
      range && request.verb !== 'watch' && (candidates.length === 0 || formOf(request, range) === 'document');
    const document = wantsDocument && catalog.get(idOf(subjectOf(owner, request, scope, 'document')));
    // A Table that was read is a better answer than the plain objects that kubectl also accepts.
    return document ? [{ view: document, holder: document, range, form: 'document' }] : candidates;
  }

  #get({ scope, moment }: Asked, { view, holder, form }: Candidate, content: Content, lacking: Scope[]): Verdict {
    const granted = view.head.subject.scope;
    const selection = select(holder.head, granted, form);
    const key = keyOf(scope);
    const found = content.get(key);
    if (!selection || !reaches(holder.head.resourceVersion, moment)) return 'unknown';
    if (found && selection.includes(key, found)) {
      // It has been deleted or changed since this view was confirmed.
      if (lacking.some((newer) => matcher(scope, newer)?.(found) !== false)) return 'unsafe';
      const headers = { 'content-type': contentTypeOf(selection.encoding) };
      return { status: 200, headers, body: selection.shape(found).standalone() };
    }
    const fits = PLAIN_NAME.test(scope.name) && fitsNamespacing(scope, content, true);
    if (view.head.subject.verb === 'list' && covers(granted, scope) && fits) {
      const details = { name: scope.name, group: scope.group || undefined, kind: scope.resource };
      return statusResponse(failure(404, 'NotFound', `${qualifiedName(scope)} "${scope.name}" not found`, details));
    }
    if (view.head.subject.verb === 'list' && matcher(scope, granted)) lacking.push(granted);
    return 'unknown';
  }

  #collection({ request, scope, moment }: Asked, { view, holder, form, range }: Candidate, content: Content): Verdict {
    const { head } = holder;
    const state = { content, version: head.resourceVersion };
    const selection = select(head, scope, form);
    if (!selection || !fitsNamespacing(scope, content, false)) return 'unknown';
    if (!reaches(state.version, moment)) {
      // A position in another question's history, such as a bookmark, says nothing about this view.
      if (view === holder && !head.drifting && covers(scope, head.subject.scope)) this.#views.fallBehind(view);
      if (moment.at !== 'after') return 'unsafe';
    }
    if (request.verb === 'list') return listFrom(state, selection, moment, request.options.limit) ?? 'unknown';
    if (state.version === '') return 'unknown';
    const cursor = Cursor.open(state, selection, moment, request);
    const { encoding } = selection;
    if (cursor) return watchResponse(encoding, offlineWatch(cursor, request, range, this.#uplink));
    return watchResponse(encoding, [expired(encoding, request.options.resourceVersion, content.historyFrom)]);
  }
}

function byRecency({ view: a, holder: x }: Candidate, { view: b, holder: y }: Candidate): number {
  // A caller may be allowed to list what it may not get.
  const refusals = Number(b.head.reply?.status === 403) - Number(a.head.reply?.status === 403);
  const same = x.head.resourceVersion === y.head.resourceVersion && x.head.resourceVersion !== '';
  return refusals || (same ? 0 : y.head.sequence - x.head.sequence);
}

/** The server knows no namespace for a Node, and no Pod by name without one. */
function fitsNamespacing({ namespace }: Scope, content: Content, byName: boolean): boolean {
  const namespaced = content.entries()[0]?.[0].includes('/');
  return namespaced === undefined || (namespace === '' ? !byName || !namespaced : namespaced);
}
