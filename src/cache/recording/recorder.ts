import { type ApiRequest, type ApiResponse, type Handler, header, type Stage } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import { formatOf } from '../../wire/encoding.ts';
import { frameWatch } from '../../wire/framing.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { listFor } from '../../wire/relist.ts';
import { WatchBody, type WatchEvent } from '../../wire/watch.ts';
import type { Identity } from '../callers/callers.ts';
import type { Owners } from '../owners.ts';
import { MAX_READ_BYTES } from '../reading/document.ts';
import { momentOf } from '../reading/moment.ts';
import { type Scope, scopeOf } from '../views/scope.ts';
import { acceptedBy, formOf, idOf, isKeptRead, type Owner, type Subject, subjectOf } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { objectIn } from '../writes/write.ts';
import { ListRecorder } from './lists.ts';
import type { RelistPace } from './relist-pace.ts';
import { recordObject, recordVerbatim } from './replies.ts';
import { recordWatch } from './watches.ts';
import { type Whole, whenWhole } from './whole.ts';

/** The stage that keeps what the server says to cached callers. */
export function recording(views: Views, owners: Owners, pace: RelistPace): Stage {
  const lists = new ListRecorder(views);
  return (next) => {
    async function read(request: ApiRequest): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const [response, identity] = await Promise.all([next(request), owners.callers.identify(request)]);
      if (!identity) return response;
      if (request.verb === 'watch') return watch(request, identity, response, askedAt);
      const owner = owners.ownerOf(request, identity);
      if (!owner) return response;
      const subject = subjectFor(owner, request, response);
      if (response.status === 200) return record(subject, request, response, askedAt);
      if (request.verb !== 'get' || (response.status !== 403 && response.status !== 404)) return response;
      // kubelet exits on a 404 for its CSINode that it cannot answer with a create. It survives a 503.
      if (request.caller.kind !== 'node') return recordVerbatim(views, subject, response, askedAt);
      if (response.status === 404) forget(owner, subject.scope);
      return response;
    }

    function record(subject: Subject, request: ApiRequest, response: ApiResponse, askedAt: number): ApiResponse {
      // A look into the past says nothing about the present.
      const { continue: page, resourceVersion } = request.options;
      const past = page === '' && momentOf(request)?.at === 'exactly';
      const isLater = (view: View): boolean =>
        compareVersions(views.holderOf(view)?.head.resourceVersion ?? '', resourceVersion) > 0;
      if (past && views.catalog.overlapping(subject, subject.scope).some(isLater)) return response;
      if (subject.form === 'document') return recordVerbatim(views, subject, response, askedAt);
      if (request.verb === 'list') return lists.record(subject, request, response, askedAt);
      return whenWhole(response, MAX_READ_BYTES, (whole) => {
        const object = objectOf(whole);
        if (object) recordObject(views, subject, object, askedAt);
      });
    }

    /** Any watch may come to be cached while it is open. */
    function watch(request: ApiRequest, identity: Identity, response: ApiResponse, askedAt: number): ApiResponse {
      const framed = formOf(request, acceptedBy(request)[0]) !== 'document' && frameWatch(response);
      if (!framed) return response;
      const subject = (): Subject | undefined => {
        const owner = owners.ownerOf(request, identity);
        return owner && subjectFor(owner, request, response);
      };
      const first = subject();
      const source = (first && views.catalog.get(idOf(first))?.head.source) ?? '';
      const events =
        views.watchers(source) > 0
          ? whileFed(source, framed.body.events)
          : recordWatch({ views, pace, relist, askedAt, selection: owners }, request, framed.body.events, subject);
      return { ...framed, body: new WatchBody(framed.body.encoding, events) };
    }

    /** After its own write, a client's get is answered with the reply to that write. */
    async function write(request: ApiRequest, owner: Owner): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const response = await next(request);
      if (response.status >= 300) return response;
      const scope = scopeOf(request);
      // A Lease is renewed every few seconds, and is of no use once it is old.
      if (request.verb === 'delete' || scope.resource === 'leases') {
        forget(owner, scope);
        return response;
      }
      return whenWhole(response, MAX_READ_BYTES, (whole) => {
        const object = objectOf(whole);
        // The receipt for a queued Event has no version.
        if (!object?.meta.name || !object.meta.resourceVersion) return;
        const named = { ...scope, name: object.meta.name };
        const near = views.catalog.near(owner, named);
        if (near.length === 0 || near.some(({ head }) => head.reply?.status === 403)) return;
        const subject = views.catalog.resolve(subjectOf(owner, request, named, 'objects', object.encoding));
        forget(owner, named, idOf(subject));
        recordObject(views, subject, object, askedAt);
      });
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
      const identity = isObjectWrite(request) && owners.callers.known(request);
      const concerned = identity && views.catalog.overlapping(identity, scopeOf(request)).length > 0;
      return concerned ? write(request, { ...identity, agent: request.agent }) : next(request);
    };
  };

  function subjectFor(owner: Owner, request: ApiRequest, response: ApiResponse): Subject {
    const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
    const form = encoding ? formOf(request, acceptedBy(request)[0]) : 'document';
    return views.catalog.resolve(subjectOf(owner, request, scopeOf(request), form, encoding));
  }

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

  /** Removes what the owner's gets of one object left, a refusal aside. */
  function forget(owner: Owner, scope: Scope, except?: string): void {
    for (const view of scope.name === '' ? [] : views.catalog.near(owner, scope)) {
      const { subject, reply } = view.head;
      if (subject.verb === 'get' && reply?.status !== 403 && view.id !== except) views.remove(view);
    }
  }
}

/** Undefined for an answer that the hub cannot read, which passes all the same. */
function objectOf(whole: Whole | undefined): RawObject | undefined {
  return whole && objectIn(whole, (object) => object.meta && object.type && object);
}

function isObjectWrite({ verb, target, options }: ApiRequest): boolean {
  if (!target || options.dryRun || (target.subresource !== '' && target.subresource !== 'status')) return false;
  return verb === 'create' ? target.name === '' : verb === 'update' || verb === 'patch' || verb === 'delete';
}
