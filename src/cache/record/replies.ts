import type { Body } from '../../kube/body.ts';
import { type ApiResponse, header } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/query.ts';
import { bufferResponse, inflateAtOnce, inflatesAtOnce, objectIn } from '../../wire/framing.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { readDocument } from '../read/document.ts';
import { isStale, type View } from '../views/view.ts';
import { idOf, type ViewKey } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';
import { isForm } from './lists.ts';

/** OpenAPI with many custom resources is the largest. */
const MAX_DOCUMENT_BYTES = 16 << 20;

/** Records the object in the reply to a get or a write. */
export function recordObject(views: Views, viewKey: ViewKey, object: RawObject, askedAt: number): void {
  const { resourceVersion, name } = object.meta;
  const known = views.index.get(idOf(viewKey));
  // kubelet gets a pod before each report of its status. Its watch has brought the same bytes, which need no second copy.
  const hasIt = (view: View, { id, head } = view): boolean =>
    views.feeds.watchers(id) > 0 &&
    !isStale(view) &&
    isAlike(head.subject, viewKey) &&
    compareVersions(head.resourceVersion, resourceVersion) >= 0 &&
    (matcher(viewKey.scope, head.subject.scope)?.(object) ?? false);
  const needless = !known?.head.reply && views.index.near(viewKey, viewKey.scope).some((view) => hasIt(view));
  if (name !== viewKey.scope.name || !isForm(viewKey, object.type) || needless) {
    if (known) views.remove(known);
  } else if (known && !isStale(known) && resourceVersion !== '' && known.head.resourceVersion === resourceVersion) {
    known.head.askedAt = askedAt;
    views.confirm(known);
  } else {
    const listing = views.listing(viewKey, askedAt);
    listing.add(object);
    listing.commit({ resourceVersion, type: object.type });
  }
}

/** A watch has brought this object, so the copy that a get or a write left is no longer needed. */
export function dropCopy(views: Views, watched: ViewKey, { meta }: RawObject): void {
  for (const view of views.index.near(watched, { ...watched.scope, namespace: meta.namespace, name: meta.name })) {
    const { subject, resourceVersion, reply } = view.head;
    const overtaken = compareVersions(resourceVersion, meta.resourceVersion) <= 0;
    if (subject.verb === 'get' && !reply && overtaken && isAlike(subject, watched)) views.remove(view);
  }
}

/** Records a body to be given again as it is. One that is too large, or not the JSON that it claims to be, is not kept. */
export function recordVerbatim(views: Views, viewKey: ViewKey, response: ApiResponse, askedAt: number): ApiResponse {
  return whenWhole(response, MAX_DOCUMENT_BYTES, (whole) => {
    if (!whole) return;
    const { 'content-type': contentType, etag } = whole.headers;
    if (header(whole.headers, 'content-type').startsWith('application/json') && !objectIn(whole, () => true)) return;
    const listing = views.listing(viewKey, askedAt);
    listing.addBody(whole.body);
    listing.commit({
      resourceVersion: (whole.status === 200 && viewKey.scope.resource && readDocument(whole).version) || '',
      reply: { status: whole.status, headers: { 'content-type': contentType, etag } },
    });
  });
}

function isAlike(a: ViewKey, b: ViewKey): boolean {
  return a.agent === b.agent && a.form === b.form && a.encoding === b.encoding;
}

export type Whole = ApiResponse & { body: Buffer };
type Take = (whole: Whole | undefined) => void;

/** Several stages look at one answer, which is put together and inflated once. */
const watched = new WeakMap<Body, { readonly limit: number; readonly takers: Take[] }>();

/**
 * Passes an answer on unchanged and at its own pace, and shows `take` the whole of it, inflated, before its end.
 * `take` gets undefined for one that is larger than `limit`. It is not called for one that is cut short, which tells its
 * client nothing.
 */
export function whenWhole(response: ApiResponse, limit: number, take: Take): ApiResponse {
  const { body, headers, meter } = response;
  if (Buffer.isBuffer(body) && headers['content-encoding'] === undefined) {
    take(response as Whole);
    return response;
  }
  const earlier = watched.get(body);
  if (earlier?.limit === limit) {
    earlier.takers.push(take);
    return response;
  }
  const takers = [take];
  const takeAll: Take = (whole) => {
    for (const one of takers) one(whole);
  };
  async function* passing(): AsyncGenerator<Buffer> {
    let chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of Buffer.isBuffer(body) ? [body] : body) {
      size += chunk.length;
      if (size <= limit) chunks.push(chunk);
      else chunks = [];
      meter?.hold(response, size <= limit ? size : 0);
      yield chunk;
    }
    if (size > limit) takeAll(undefined);
    else await showInflated({ ...response, body: Buffer.concat(chunks) }, limit, takeAll);
    meter?.hold(response, 0);
  }
  // Without its length the client waits for the end of the stream, by when `take` has run.
  const passed = { ...response, headers: { ...headers, 'content-length': undefined }, body: passing() };
  watched.set(passed.body, { limit, takers });
  return passed;
}

async function showInflated(response: ApiResponse, limit: number, take: Take): Promise<void> {
  let whole: Whole | undefined;
  try {
    await response.meter?.step();
    // A body that a waiting promise has held stays in memory until the next full collection.
    whole = inflatesAtOnce(response, limit) ? inflateAtOnce(response) : await bufferResponse(response, limit);
  } catch {
    // It passes all the same.
  }
  take(whole);
}
