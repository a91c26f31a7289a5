import type { ApiRequest, ApiResponse } from '../../kube/handler.ts';
import type { TypeMeta } from '../../wire/encoding.ts';
import { frameList } from '../../wire/framing.ts';
import type { ListHead } from '../../wire/list.ts';
import { METADATA_ONLY } from '../../wire/raw-object.ts';
import type { Description } from '../views/view.ts';
import { idOf, isVital, type ViewKey } from '../views/view-key.ts';
import type { Listing, Views } from '../views/views.ts';

/** How long to wait for a list's next page. etcd's compaction ends a continue token about as soon. */
const PAGE_TIMEOUT_MS = 5 * 60_000;
/** Lists that wait for their next page: so many for the node, and as many for all others together. */
const MAX_UNFINISHED = 64;

interface Unfinished {
  readonly listing: Listing;
  readonly token: string;
  readonly vital: boolean;
  readonly timer: NodeJS.Timeout;
}

/** Records lists as they pass. A view is replaced only after the last page, and only if every page was seen. */
export class ListRecorder {
  readonly #views: Views;
  readonly #unfinished = new Map<string, Unfinished>();

  constructor(views: Views) {
    this.#views = views;
  }

  record(viewKey: ViewKey, request: ApiRequest, response: ApiResponse, askedAt: number): ApiResponse {
    const framed = frameList(response);
    const id = idOf(viewKey);
    const token = request.options.continue;
    if (!framed || (token !== '' && this.#unfinished.get(id)?.token !== token)) return response;
    const listing = token === '' ? this.#views.listing(viewKey, askedAt) : (this.#take(id) as Listing);
    let type: TypeMeta | undefined;
    // The items of a metrics API have no names to be kept under.
    let named = true;
    const body = framed.body.observe({
      items: (batch): void => {
        type ??= batch[0]?.type;
        named &&= batch.every(({ meta }) => meta.name !== '');
        for (const object of batch) listing.add(object);
      },
      abandoned: listing.discard,
      end: (head): void => {
        if (!named || !isForm(viewKey, itemType(head))) listing.discard();
        else if (head.continue !== '') this.#keep(id, { listing, token: head.continue, vital: isVital(viewKey) });
        else listing.commit(describeList(head, type));
      },
    });
    return { ...framed, body };
  }

  #keep(id: string, list: Omit<Unfinished, 'timer'>): void {
    this.#take(id)?.discard();
    const alike = [...this.#unfinished].flatMap(([other, { vital }]) => (vital === list.vital ? other : []));
    if (alike.length >= MAX_UNFINISHED) this.#take(alike[0] as string)?.discard();
    const timer = setTimeout(() => this.#take(id)?.discard(), PAGE_TIMEOUT_MS).unref();
    this.#unfinished.set(id, { ...list, timer });
  }

  #take(id: string): Listing | undefined {
    const unfinished = this.#unfinished.get(id);
    clearTimeout(unfinished?.timer);
    this.#unfinished.delete(id);
    return unfinished?.listing;
  }
}

/** A server may answer in a later choice of the Accept header than the first, and its Content-Type does not tell. */
export function isForm({ form }: ViewKey, { kind }: TypeMeta): boolean {
  return (
    kind !== '' && kind !== 'Status' && kind !== 'Table' && (kind === METADATA_ONLY.kind) === (form === 'metadata')
  );
}

/** `type` is that of its first item, if it has any. */
export function describeList(head: ListHead, type: TypeMeta | undefined): Description {
  return { resourceVersion: head.resourceVersion, type: type?.kind ? type : itemType(head), listKind: head.type.kind };
}

function itemType({ type }: ListHead): TypeMeta {
  return { apiVersion: type.apiVersion, kind: type.kind.replace(/List$/, '') };
}
