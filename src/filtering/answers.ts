import { type ApiRequest, type ApiResponse, type Handler, header } from '../kube/handler.ts';
import { qualifiedName, type Target } from '../kube/request.ts';
import { failure, statusResponse } from '../kube/status.ts';
import { contentTypeOf, formatOf, parseAccept } from '../wire/encoding.ts';
import { bufferResponse, frameList, frameWatch } from '../wire/framing.ts';
import { readObject } from '../wire/raw-object.ts';
import { WatchBody } from '../wire/watch.ts';
import type { Chain } from './chain.ts';
import { FilteredWatch, type Lane } from './filtered-watch.ts';

/** The subresources whose answers are the object itself, rather than a Scale, a Binding or a log. */
const WHOLE_OBJECT = new Set(['', 'status', 'ephemeralcontainers', 'resize', 'approval', 'finalize']);

export function carriesObjects({ subresource }: Target): boolean {
  return WHOLE_OBJECT.has(subresource);
}

/** Offers the server only what the chain can rewrite. Clients decode by Content-Type, and all of them read JSON. */
export function acceptingRewritable(request: ApiRequest, jsonOnly: boolean): ApiRequest {
  const ranges = parseAccept(header(request.headers, 'accept'));
  const usable = ranges.filter(({ encoding, as }) => as !== '' || encoding === 'json' || (encoding && !jsonOnly));
  if (usable.length === ranges.length) return request;
  const texts = usable.map(({ text }) => text);
  if (usable.every(({ as }) => as !== '')) texts.push(contentTypeOf('json'));
  return { ...request, headers: { ...request.headers, accept: texts.join(', ') } };
}

export function filterAnswer(
  request: ApiRequest,
  response: ApiResponse,
  lane: Lane,
  next: Handler,
): ApiResponse | Promise<ApiResponse> {
  if (request.verb === 'list' || request.verb === 'deletecollection') return filterList(request, response, lane);
  if (request.verb !== 'watch') return filterObject(request, response, lane.chain());
  const watch = frameWatch(response);
  if (!watch) return response;
  const { encoding } = watch.body;
  return {
    ...watch,
    body: new WatchBody(encoding, new FilteredWatch(request, next, lane, encoding).events(watch.body)),
  };
}

function filterList(request: ApiRequest, response: ApiResponse, lane: Lane): ApiResponse {
  const history = lane.history();
  const list = history && frameList(response);
  if (!list) return response;
  const chain = lane.chain();
  const body = (chain.idle ? list.body : list.body.rewrite((item) => chain.apply(item))).observe({
    items: () => {},
    end: ({ resourceVersion }) => {
      history.listed(resourceVersion, request.options.resourceVersion);
      history.served(chain, resourceVersion);
    },
  });
  return { ...list, body };
}

async function filterObject(request: ApiRequest, response: ApiResponse, chain: Chain): Promise<ApiResponse> {
  const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
  if (chain.idle || !encoding || response.status >= 300) return response;
  const whole = await bufferResponse(response);
  const object = readObject(encoding, whole.body);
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
