import { type ApiRequest, type ApiResponse, type Handler, header, type Stage } from '../../kube/handler.ts';
import { formatOf } from '../../wire/encoding.ts';
import { bufferResponse, frameWatch } from '../../wire/framing.ts';
import { listFor } from '../../wire/relist.ts';
import { WatchBody, type WatchEvent } from '../../wire/watch.ts';
import type { Owners } from '../owners.ts';
import { momentOf } from '../reading/moment.ts';
import { covers, type Scope, scopeOf } from '../views/scope.ts';
import { acceptedBy, formOf, idOf, isKeptRead, type Owner, type Subject, subjectOf } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { isDryRun, objectIn } from '../writes/write.ts';
import { ListRecorder } from './lists.ts';
import type { RelistPace } from './relist-pace.ts';
import { recordObject, recordVerbatim } from './replies.ts';
import { type WatchContext, WatchRecorder } from './watches.ts';

/** The stage that keeps what the server says to cached callers. */
export function recording(views: Views, owners: Owners, pace: RelistPace): Stage {
  const lists = new ListRecorder(views);

  return (next) => {
    const watching: WatchContext = { views, pace, relist };

    async function read(request: ApiRequest): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const [response, owner] = await Promise.all([next(request), owners.identify(request)]);
      if (response.status === 403) withdraw(request);
      if (!owner) return response;
      const form = formOf(request, acceptedBy(request)[0]);
      const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
      const subject = subjectOf(owner, request, scopeOf(request), encoding ? form : 'document', encoding);
      if (response.status === 200) return record(subject, request, response, askedAt);
      if (request.verb !== 'get' || (response.status !== 403 && response.status !== 404)) return response;
      // kubelet exits on a 404 for its CSINode that it cannot answer with a create. It survives a 503.
      if (request.caller.kind !== 'node') return recordVerbatim(views, subject, response, askedAt);
      if (response.status === 404) forget(owner, subject.scope);
      return response;
    }

    function record(
      subject: Subject,
      request: ApiRequest,
      response: ApiResponse,
      askedAt: number,
    ): Promise<ApiResponse> | ApiResponse {
      if (request.verb === 'watch') {
        const framed = subject.form !== 'document' && frameWatch(response);
        if (!framed) return response;
        const source = views.catalog.get(idOf(subject))?.head.source ?? '';
        const events =
          views.watchers(source) > 0
            ? whileFed(source, framed.body.events)
            : new WatchRecorder(watching, subject, request).record(framed.body.events, askedAt);
        return { ...framed, body: new WatchBody(framed.body.encoding, events) };
      }
      // A look into the past says nothing about the present.
      const past = request.options.continue === '' && momentOf(request)?.at === 'exactly';
      const rival = ({ head }: View): boolean => !head.reply && head.subject.encoding === subject.encoding;
      if (past && views.catalog.near(subject, subject.scope).some(rival)) return response;
      if (subject.form === 'document') return recordVerbatim(views, subject, response, askedAt);
      if (request.verb === 'list') return lists.record(subject, request, response, askedAt);
      return recordObject(views, subject, response, askedAt);
    }

    /** A get must not give an older answer than the reply to the same client's write did. */
    async function write(request: ApiRequest, owner: Owner): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const streamed = await next(request);
      if (streamed.status >= 300 || isDryRun(request)) return streamed;
      const response = await bufferResponse(streamed);
      const scope = scopeOf(request);
      const named = { ...scope, name: scope.name || (objectIn(response, ({ meta }) => meta.name) ?? '') };
      const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
      // A Lease is renewed every few seconds, and is of no use once it is old.
      const kept =
        request.verb !== 'delete' &&
        scope.resource !== 'leases' &&
        ['', 'status'].includes(request.target?.subresource ?? '') &&
        getsOf(owner, named).length > 0;
      const subject = kept && encoding ? subjectOf(owner, request, named, 'objects', encoding) : undefined;
      forget(owner, named, subject && idOf(subject));
      return subject ? recordObject(views, subject, response, askedAt) : response;
    }

    async function relist(subject: Subject, watch: ApiRequest): Promise<string> {
      const askedAt = views.sequence;
      const recorded: Handler = async (request) => lists.record(subject, request, await next(request), askedAt);
      const list = await listFor(recorded, watch, {});
      if (!list) throw new Error('the list was refused');
      return (await list.read(() => {})).resourceVersion;
    }

    return (request) => {
      if (isKeptRead(request)) return read(request);
      const owner = isObjectWrite(request) ? owners.known(request) : undefined;
      return owner && outdates(owner, request) ? write(request, owner) : next(request);
    };
  };

  /**
   * A reader of a shared view that passes through for once needs no copy, as long as that view is being fed. Then its
   * watch ends, or it would see what the view lacks. Its next one starts the view again.
   */
  async function* whileFed(source: string, events: AsyncIterable<WatchEvent[]>): AsyncGenerator<WatchEvent[]> {
    for await (const batch of events) {
      if (views.watchers(source) === 0) return;
      yield batch;
    }
  }

  function outdates(owner: Owner, request: ApiRequest): boolean {
    const scope = scopeOf(request);
    if (request.verb !== 'create') return getsOf(owner, scope).length > 0;
    // Only its reply will name the object, which a remembered 404 may be about.
    for (const { head } of request.caller.kind === 'token' ? views.catalog.ownedBy(owner.owner) : []) {
      if (head.reply?.status === 404 && head.subject.scope.resource === scope.resource) return true;
    }
    return false;
  }

  /** The views that the owner's gets of one object left. */
  function getsOf(owner: Owner, scope: Scope): View[] {
    const near = scope.name === '' ? [] : views.catalog.near(owner, scope);
    return near.filter(({ head: { subject } }) => subject.verb === 'get' && subject.scope.name === scope.name);
  }

  function forget(owner: Owner, scope: Scope, except?: string): void {
    for (const view of getsOf(owner, scope)) if (view.id !== except) views.remove(view);
  }

  /** Under whichever agent, the caller loses each view that could answer what it may no longer ask. */
  function withdraw(request: ApiRequest): void {
    const identity = request.caller.kind === 'token' && request.target && owners.callers.known(request);
    if (!identity) return;
    const asked = scopeOf(request);
    for (const view of [...views.catalog.ownedBy(identity.owner)]) {
      const { subject, reply } = view.head;
      if (subject.scope.resource !== asked.resource || subject.scope.group !== asked.group || reply?.status === 403)
        continue;
      // RBAC does not look at selectors, so a refusal holds for all of them.
      const place = { ...subject.scope, labelSelector: '', fieldSelector: '' };
      if ((subject.verb === 'list' || request.verb === 'get') && covers(place, asked)) views.remove(view);
    }
  }
}

function isObjectWrite({ verb, target }: ApiRequest): boolean {
  if (verb === 'create') return target?.name === '';
  return (verb === 'update' || verb === 'patch' || verb === 'delete') && Boolean(target?.name);
}
