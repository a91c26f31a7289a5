import type { ApiRequest, ApiResponse } from '../../kube/handler.ts';
import { isConflict } from '../views/view.ts';
import { createdBy, type Reader, viewKeyOf } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';
import { recordVerbatim } from './replies.ts';

/**
 * Keeps the server's 409 for a create, until it answers that create in another way. `reader` is absent where the
 * caller is not cached under this agent.
 */
export function recordCreate(
  views: Views,
  { owner, reader, askedAt }: { owner: string; reader: Reader | undefined; askedAt: number },
  request: ApiRequest,
  response: ApiResponse,
): ApiResponse {
  const { status, headers } = response;
  if (status === 429 || status >= 500 || headers['cache-status'] !== undefined) return response;
  const kept = views.index.overlapping({ owner }, request.query).filter(({ head }) => isConflict(head));
  const created = (kept.length > 0 || status === 409) && createdBy(request);
  if (status === 409) {
    if (!created || !reader) return response;
    return recordVerbatim(
      views,
      views.index.resolve(viewKeyOf(reader, request, created, 'document')),
      response,
      askedAt,
    );
  }
  // RBAC does not look at the name in a create, so a refusal holds for all of them.
  for (const view of kept) {
    if (status === 403 || (created && view.head.subject.scope.name === created.name)) views.remove(view);
  }
  return response;
}
