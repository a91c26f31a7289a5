import { type ApiRequest, type ApiResponse, type Handler, header, type Stage } from '../../kube/handler.ts';
import { parseQuestion, pathOf } from '../../kube/request.ts';
import { contentTypeOf, formatOf } from '../../wire/encoding.ts';
import { bufferResponse, frameList, frameWatch } from '../../wire/framing.ts';
import { WatchBody } from '../../wire/watch.ts';
import type { Owners } from '../owners.ts';
import { covers, type Scope, scopeOf } from '../views/scope.ts';
import { acceptedBy, formOf, idOf, isKeptRead, type Owner, type Subject, subjectOf } from '../views/subject.ts';
import type { Views } from '../views/views.ts';
import { ListRecorder } from './lists.ts';
import type { RelistPace } from './relist-pace.ts';
import { recordObject, recordVerbatim } from './replies.ts';
import { type WatchContext, WatchRecorder } from './watches.ts';

const AS_METADATA = ';as=PartialObjectMetadataList;g=meta.k8s.io;v=v1';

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
        // A reader of a shared view that passes through for once needs no copy, as long as that view is being fed.
        const source = views.catalog.get(idOf(subject))?.head.source;
        const framed = subject.form !== 'document' && views.watchers(source ?? '') === 0 && frameWatch(response);
        if (!framed) return response;
        const events = new WatchRecorder(watching, subject, request).record(framed.body.events, askedAt);
        return { ...framed, body: new WatchBody(framed.body.encoding, events) };
      }
      // A look into the past says nothing about the present.
      const { resourceVersion, resourceVersionMatch, limit } = request.options;
      if (
        resourceVersionMatch === 'Exact' ||
        (request.verb === 'list' && limit > 0 && resourceVersionMatch === '' && Number(resourceVersion) > 0)
      ) {
        if (subject.form !== 'document' && views.catalog.get(idOf(subject))) return response;
      }
      if (subject.form === 'document') return recordVerbatim(views, subject, response, askedAt);
      if (request.verb === 'list') return lists.record(subject, request, response, askedAt);
      return recordObject(views, subject, response, askedAt);
    }

    /** A get must not give an older object than the reply to the same client's write did. */
    async function write(request: ApiRequest, owner: Owner, scope: Scope): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const response = await next(request);
      if (response.status >= 300 || /[?&]dryRun=/.test(request.url)) return response;
      const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
      // A Lease is renewed every few seconds, and is of no use once it is old.
      const kept =
        request.verb !== 'delete' &&
        scope.resource !== 'leases' &&
        ['', 'status'].includes(request.target?.subresource ?? '');
      const subject = kept && encoding ? subjectOf(owner, request, scope, 'objects', encoding) : undefined;
      forget(owner, scope, subject && idOf(subject));
      return subject ? recordObject(views, subject, response, askedAt) : response;
    }

    async function relist(subject: Subject, watch: ApiRequest): Promise<string> {
      const { scope, encoding = 'json', form } = subject;
      const byName = scope.name && `metadata.name=${scope.name}`;
      const fieldSelector = [scope.fieldSelector, byName].filter(Boolean).join(',');
      const query = new URLSearchParams({ labelSelector: scope.labelSelector, fieldSelector });
      const accept = contentTypeOf(encoding) + (form === 'metadata' ? AS_METADATA : '');
      const request: ApiRequest = {
        ...watch,
        ...parseQuestion('GET', `${pathOf({ ...scope, name: '' })}?${query}`),
        headers: { ...watch.headers, accept, 'accept-encoding': 'gzip' },
        waitForLink: false,
      };
      const askedAt = views.sequence;
      const response = await next(request);
      const listed = response.status === 200 && frameList(lists.record(subject, request, response, askedAt));
      if (listed) return (await listed.body.read(() => {})).resourceVersion;
      await bufferResponse(response);
      throw new Error(`the list was answered ${response.status}`);
    }

    const handle: Handler = (request) => {
      if (isKeptRead(request)) return read(request);
      const changes = request.verb === 'update' || request.verb === 'patch' || request.verb === 'delete';
      const owner = changes && request.target?.name ? owners.known(request) : undefined;
      const scope = owner && scopeOf(request);
      const affected = scope && views.catalog.near(owner, scope).some(({ head }) => head.subject.verb === 'get');
      return affected ? write(request, owner, scope) : next(request);
    };
    return handle;
  };

  /** Removes the owner's gets of one object. */
  function forget(owner: Owner, scope: Scope, except?: string): void {
    for (const view of views.catalog.near(owner, scope)) {
      const { subject } = view.head;
      const same = subject.verb === 'get' && subject.scope.name === scope.name && scope.resource !== '';
      if (same && view.id !== except) views.remove(view);
    }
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
