import type { Principal } from '../../auth/principal.ts';
import type { Principals } from '../../auth/principals.ts';
import type { Clock } from '../../base/clock.ts';
import { listFor } from '../../client/relist.ts';
import { type ApiRequest, type ApiResponse, type Handler, header, isQueued, type Stage } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import type { Store } from '../../store/store.ts';
import { formatOf } from '../../wire/encoding.ts';
import { frameWatch, objectIn } from '../../wire/framing.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { WatchBody, type WatchEvent } from '../../wire/watch.ts';
import type { Plugins } from '../gc/plugins.ts';
import type { CachePolicy } from '../policy.ts';
import { MAX_READ_BYTES } from '../read/document.ts';
import { versionMatchOf } from '../read/version-match.ts';
import type { RelistBackOff } from '../views/feeds.ts';
import type { PodList } from '../views/pod-list.ts';
import { isConflict, type View } from '../views/view.ts';
import {
  acceptedBy,
  formOf,
  idOf,
  isKeptCreate,
  isKeptRead,
  type Reader,
  type ViewKey,
  viewKeyOf,
} from '../views/view-key.ts';
import type { Views } from '../views/views.ts';
import { recordCreate } from './creates.ts';
import { ListRecorder } from './lists.ts';
import { isKubeletsPodRead, podsFirst } from './pods-first.ts';
import { recordObject, recordVerbatim, type Whole, whenWhole } from './replies.ts';
import { recordWatch } from './watches.ts';

export interface RecorderParts {
  readonly store: Store;
  readonly views: Views;
  readonly principals: Principals;
  readonly policy: CachePolicy;
  readonly podList: PodList;
  readonly plugins: Plugins;
  readonly relists: RelistBackOff;
  readonly clock: Clock;
}

/** The stage that keeps what the server says to cached callers. */
export function recording({
  store,
  views,
  principals,
  policy,
  podList,
  plugins,
  relists,
  clock,
}: RecorderParts): Stage {
  const savingPodsFirst = podsFirst(podList, store, clock);
  const lists = new ListRecorder(views);
  return (next) => {
    async function read(request: ApiRequest): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const [response, principal] = await Promise.all([next(request), principals.identify(request)]);
      if (!principal) return response;
      const missing = response.status === 404 && request.verb !== 'get' && request.caller.kind !== 'node';
      if (request.verb === 'watch' && !missing) return watch(request, principal, response, askedAt);
      const reader = policy.readerOf(request, principal);
      if (!reader) return response;
      if (missing) return recordVerbatim(views, keyForMissing(reader, request), response, askedAt);
      if (response.status === 200) plugins.noteRead(principal, request);
      const viewKey = keyFor(reader, request, response);
      if (response.status === 200) return record(viewKey, request, response, askedAt);
      if (request.verb !== 'get' || (response.status !== 403 && response.status !== 404)) return response;
      // kubelet exits on a 404 for its CSINode that it cannot answer with a create. It survives a 503.
      if (request.caller.kind !== 'node') return recordVerbatim(views, viewKey, response, askedAt);
      if (response.status === 404) forget(reader, viewKey.scope);
      return response;
    }

    function record(viewKey: ViewKey, request: ApiRequest, response: ApiResponse, askedAt: number): ApiResponse {
      // A list at an old resourceVersion must not become a view beside a newer one.
      const { continue: page, resourceVersion } = request.options;
      const past = page === '' && versionMatchOf(request)?.at === 'exactly';
      const isLater = (view: View): boolean =>
        compareVersions(views.index.holderOf(view)?.head.resourceVersion ?? '', resourceVersion) > 0;
      if (past && views.index.overlapping(viewKey, viewKey.scope).some(isLater)) return response;
      if (viewKey.form === 'document') return recordVerbatim(views, viewKey, response, askedAt);
      if (request.verb === 'list') return lists.record(viewKey, request, response, askedAt);
      return whenWhole(response, MAX_READ_BYTES, (whole) => {
        const object = objectOf(whole);
        if (object) recordObject(views, viewKey, object, askedAt);
      });
    }

    /** Any watch may come to be cached while it is open. */
    function watch(request: ApiRequest, principal: Principal, response: ApiResponse, askedAt: number): ApiResponse {
      const framed = formOf(request, acceptedBy(request)[0]) !== 'document' && frameWatch(response);
      if (!framed) return response;
      const viewKey = (): ViewKey | undefined => {
        const reader = policy.readerOf(request, principal);
        return reader && keyFor(reader, request, response);
      };
      const first = viewKey();
      const events =
        first && isFed(idOf(first))
          ? whileFed(idOf(first), framed.body.events)
          : recordWatch({ views, relists, relist, askedAt, selection: policy }, request, framed.body.events, viewKey);
      return { ...framed, body: new WatchBody(framed.body.encoding, events) };
    }

    /** After its own write, a client's get is answered with the reply to that write. */
    async function write(request: ApiRequest, reader: Reader): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const response = await next(request);
      if (response.status >= 300 || isQueued(response)) return response;
      const { query } = request;
      // A Lease is renewed every few seconds, and is of no use once it is old.
      if (request.verb === 'delete' || query.resource === 'leases') {
        forget(reader, query);
        return response;
      }
      return whenWhole(response, MAX_READ_BYTES, (whole) => {
        const object = objectOf(whole);
        if (!object?.meta.name || !object.meta.resourceVersion) return;
        const named = { ...query, name: object.meta.name };
        const near = views.index.near(reader, named);
        if (near.length === 0 || near.some(({ head }) => head.reply?.status === 403)) return;
        const viewKey = views.index.resolve(viewKeyOf(reader, request, named, 'objects', object.encoding));
        forget(reader, named, idOf(viewKey));
        recordObject(views, viewKey, object, askedAt);
      });
    }

    function anyWrite(request: ApiRequest): Promise<ApiResponse> {
      const principal = isObjectWrite(request) && principals.known(request);
      const concerned = principal && views.index.overlapping(principal, request.query).length > 0;
      return concerned ? write(request, { ...principal, agent: request.agent }) : next(request);
    }

    async function create(request: ApiRequest): Promise<ApiResponse> {
      const askedAt = views.sequence;
      const [response, principal] = await Promise.all([anyWrite(request), principals.identify(request)]);
      if (!principal || request.rehearsal) return response;
      const reader = response.status === 409 ? policy.readerOf(request, principal) : undefined;
      return recordCreate(views, { owner: principal.owner, reader, askedAt }, request, response);
    }

    async function relist(viewKey: ViewKey, watch: ApiRequest): Promise<string> {
      const askedAt = views.sequence;
      const recorded: Handler = async (request) => lists.record(viewKey, request, await next(request), askedAt);
      const list = await listFor(recorded, watch, {});
      if (!list) throw new Error('the list was refused');
      return (await list.read(() => {})).resourceVersion;
    }

    return (request) => {
      if (isKeptRead(request))
        return isKubeletsPodRead(request) ? read(request).then((it) => savingPodsFirst(request, it)) : read(request);
      return isKeptCreate(request) ? create(request) : anyWrite(request);
    };
  };

  function keyFor(reader: Reader, request: ApiRequest, response: ApiResponse): ViewKey {
    const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
    const form = encoding ? formOf(request, acceptedBy(request)[0]) : 'document';
    return views.index.resolve(viewKeyOf(reader, request, request.query, form, encoding));
  }

  /** The 404 may be plain text. It takes the place of the list that was asked for, and so answers the same reads. */
  function keyForMissing(reader: Reader, request: ApiRequest): ViewKey {
    const [range] = acceptedBy(request);
    return views.index.resolve(viewKeyOf(reader, request, request.query, formOf(request, range), range?.encoding));
  }

  /** Whether this view is a grant, and its shared view follows the server. */
  function isFed(id: string): boolean {
    return views.feeds.watchers(views.index.get(id)?.head.source ?? '') > 0;
  }

  /**
   * For a watch that goes to the server although its reader has a grant, and so is not recorded. It ends once the shared
   * view stops or a list replaces the grant, since nothing would keep the reader's view fresh. The next watch does.
   */
  async function* whileFed(id: string, events: AsyncIterable<WatchEvent[]>): AsyncGenerator<WatchEvent[]> {
    for await (const batch of events) {
      if (!isFed(id)) return;
      yield batch;
    }
  }

  /** Removes what the principal's gets of one object left, the refusal of a get or a create aside. */
  function forget(reader: Reader, query: Query, except?: string): void {
    for (const view of query.name === '' ? [] : views.index.near(reader, query)) {
      const { subject, reply } = view.head;
      if (subject.verb === 'get' && reply?.status !== 403 && !isConflict(view.head) && view.id !== except)
        views.remove(view);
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
