import { type ApiResponse, header } from '../../kube/handler.ts';
import { bufferResponse } from '../../wire/framing.ts';
import { matcher } from '../../wire/matching.ts';
import { readObject } from '../../wire/raw-object.ts';
import { idOf, type Subject } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { isForm } from './lists.ts';

/** OpenAPI with many custom resources is the largest. */
const MAX_DOCUMENT_BYTES = 16 << 20;

/** Records the object in the reply to a get or a write. Throws a 502 where it is malformed. */
export async function recordObject(
  views: Views,
  subject: Subject,
  streamed: ApiResponse,
  askedAt: number,
): Promise<ApiResponse> {
  const response = await bufferResponse(streamed);
  const object = readObject(subject.encoding ?? 'json', response.body);
  const { resourceVersion, name } = object.meta;
  const known = views.catalog.get(idOf(subject));
  // kubelet gets a pod before each report of its status. The watch brings the same bytes, which need no second copy.
  const watches = ({ id, head }: View): boolean =>
    views.watchers(id) > 0 &&
    !head.behind &&
    head.subject.form === subject.form &&
    head.subject.encoding === subject.encoding &&
    (matcher(subject.scope, head.subject.scope)?.(object) ?? false);

  if (
    name !== subject.scope.name ||
    !isForm(subject, object.type) ||
    views.catalog.near(subject, subject.scope).some(watches)
  ) {
    if (known) views.remove(known);
  } else if (known && !known.head.behind && resourceVersion !== '' && known.head.resourceVersion === resourceVersion) {
    views.confirm(known);
  } else {
    const listing = views.listing(subject, askedAt);
    listing.add(object);
    listing.commit({ resourceVersion, type: object.type });
  }
  return response;
}

/** Records a body to be given again as it is. It passes at its own pace, and one too large is not kept. */
export function recordVerbatim(views: Views, subject: Subject, response: ApiResponse, askedAt: number): ApiResponse {
  async function* passing(): AsyncGenerator<Buffer> {
    let chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of Buffer.isBuffer(response.body) ? [response.body] : response.body) {
      size += chunk.length;
      if (size <= MAX_DOCUMENT_BYTES) chunks.push(chunk);
      else chunks = [];
      yield chunk;
    }
    if (size > MAX_DOCUMENT_BYTES) return;
    const whole = await bufferResponse({ ...response, body: Buffer.concat(chunks) }, MAX_DOCUMENT_BYTES).catch(
      () => {},
    );
    if (!whole) return;
    const { 'content-type': contentType, etag } = whole.headers;
    if (header(whole.headers, 'content-type').startsWith('application/json')) readObject('json', whole.body);
    const listing = views.listing(subject, askedAt);
    listing.addBody(whole.body);
    listing.commit({
      resourceVersion: '',
      reply: { status: whole.status, headers: { 'content-type': contentType, etag } },
    });
  }
  // Without its length the client waits for the end of the stream, by when the view is in place.
  return { ...response, headers: { ...response.headers, 'content-length': undefined }, body: passing() };
}
