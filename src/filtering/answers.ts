import { type ApiRequest, type ApiResponse, type Handler, header, statusResponse } from '../kube/handler.ts';
import { keyOf } from '../kube/objects.ts';
import { qualifiedName, type Target } from '../kube/request.ts';
import { failure } from '../kube/status.ts';
import { formatOf } from '../wire/encoding.ts';
import { bufferResponse, frameList, frameWatch, objectIn } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { WatchBody } from '../wire/watch.ts';
import type { Chain } from './chain.ts';
import type { Hidden } from './client-objects.ts';
import { type FilterContext, FilteredWatch } from './filtered-watch.ts';

/** The subresources whose answers are the object itself, rather than a Scale, a Binding or a log. */
const WHOLE_OBJECT = new Set(['', 'status', 'ephemeralcontainers', 'resize', 'approval', 'finalize']);

export function carriesObjects({ subresource }: Target): boolean {
  return WHOLE_OBJECT.has(subresource);
}

export function filterAnswer(
  request: ApiRequest,
  response: ApiResponse,
  context: FilterContext,
  next: Handler,
): ApiResponse | Promise<ApiResponse> {
  if (request.verb === 'list' || request.verb === 'deletecollection') return filterList(request, response, context);
  if (request.verb !== 'watch') return filterObject(request, response, context.chain());
  const watch = frameWatch(response);
  if (!watch) return response;
  const { encoding } = watch.body;
  return {
    ...watch,
    body: new WatchBody(encoding, new FilteredWatch(request, next, context, encoding).events(watch.body)),
  };
}

function filterList(request: ApiRequest, response: ApiResponse, context: FilterContext): ApiResponse {
  const [chainVersions, chain] = [context.chainVersions(), context.chain()];
  const list = (chainVersions || !chain.idle) && frameList(response);
  if (!list) return response;
  const hidden: Hidden[] = [];
  const rewrite = (item: RawObject): RawObject | undefined => {
    const filtered = chain.apply(item);
    if (!filtered) hidden.push([keyOf(item.meta), item.meta.resourceVersion]);
    return filtered;
  };
  const body = (chain.idle ? list.body : list.body.rewrite(rewrite)).observe({
    items: () => {},
    end: ({ resourceVersion, continue: more }) => {
      if (!more) context.listed();
      chainVersions?.listed(resourceVersion, request.options.resourceVersion);
      chainVersions?.served(chain, resourceVersion);
      if (request.verb === 'list') context.snapshots.save(chain, request, resourceVersion, hidden);
    },
  });
  return { ...list, body };
}

async function filterObject(request: ApiRequest, response: ApiResponse, chain: Chain): Promise<ApiResponse> {
  const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
  if (chain.idle || !encoding || response.status >= 300) return response;
  const whole = await bufferResponse(response);
  // An aggregated API may send a body that is no object.
  const object = objectIn(whole, (it) => it);
  if (!object) return whole;
  const filtered = chain.apply(object);
  if (filtered && filtered !== object) return { ...whole, body: filtered.standalone() };
  // A write has happened, and a 404 would deny it.
  return filtered || request.verb !== 'get' ? whole : notFound(request.target as Target);
}

function notFound(target: Target): ApiResponse {
  const { name, group, resource } = target;
  const details = { name, group: group || undefined, kind: resource };
  return statusResponse(failure(404, 'NotFound', `${qualifiedName(target)} "${name}" not found`, details));
}
