import { type ApiResponse, header } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { readDocument } from '../reading/document.ts';
import { idOf, type Subject } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { objectIn } from '../writes/write.ts';
import { isForm } from './lists.ts';
import { whenWhole } from './whole.ts';

/** OpenAPI with many custom resources is the largest. */
const MAX_DOCUMENT_BYTES = 16 << 20;

/** Records the object in the reply to a get or a write. */
export function recordObject(views: Views, subject: Subject, object: RawObject, askedAt: number): void {
  const { resourceVersion, name } = object.meta;
  const known = views.catalog.get(idOf(subject));
  // kubelet gets a pod before each report of its status. Its watch has brought the same bytes, which need no second copy.
  const hasIt = ({ id, head }: View): boolean =>
    views.watchers(id) > 0 &&
    !head.behind &&
    isAlike(head.subject, subject) &&
    compareVersions(head.resourceVersion, resourceVersion) >= 0 &&
    (matcher(subject.scope, head.subject.scope)?.(object) ?? false);
  const needless = !known?.head.reply && views.catalog.near(subject, subject.scope).some(hasIt);
  if (name !== subject.scope.name || !isForm(subject, object.type) || needless) {
    if (known) views.remove(known);
  } else if (known && !known.head.behind && resourceVersion !== '' && known.head.resourceVersion === resourceVersion) {
    known.head.askedAt = askedAt;
    views.confirm(known);
  } else {
    const listing = views.listing(subject, askedAt);
    listing.add(object);
    listing.commit({ resourceVersion, type: object.type });
  }
}

/** A watch has brought this object, so the copy that a get or a write left ahead of it has done its job. */
export function dropCopy(views: Views, watched: Subject, { meta }: RawObject): void {
  for (const view of views.catalog.near(watched, { ...watched.scope, namespace: meta.namespace, name: meta.name })) {
    const { subject, resourceVersion, reply } = view.head;
    const overtaken = compareVersions(resourceVersion, meta.resourceVersion) <= 0;
    if (subject.verb === 'get' && !reply && overtaken && isAlike(subject, watched)) views.remove(view);
  }
}

/** Records a body to be given again as it is. One that is too large, or not the JSON that it claims to be, is not kept. */
export function recordVerbatim(views: Views, subject: Subject, response: ApiResponse, askedAt: number): ApiResponse {
  return whenWhole(response, MAX_DOCUMENT_BYTES, (whole) => {
    if (!whole) return;
    const { 'content-type': contentType, etag } = whole.headers;
    if (header(whole.headers, 'content-type').startsWith('application/json') && !objectIn(whole, () => true)) return;
    const listing = views.listing(subject, askedAt);
    listing.addBody(whole.body);
    listing.commit({
      resourceVersion: (whole.status === 200 && subject.scope.resource && readDocument(whole).version) || '',
      reply: { status: whole.status, headers: { 'content-type': contentType, etag } },
    });
  });
}

function isAlike(a: Subject, b: Subject): boolean {
  return a.agent === b.agent && a.form === b.form && a.encoding === b.encoding;
}
