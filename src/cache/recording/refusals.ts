import type { ApiRequest } from '../../kube/handler.ts';
import { splitUrl } from '../../kube/request.ts';
import { covers, scopeOf } from '../views/scope.ts';
import type { Subject } from '../views/subject.ts';
import type { Views } from '../views/views.ts';

/** The server has refused this read. Its caller loses each view that could answer it, under whichever agent. */
export function withdraw(views: Views, owner: string, request: ApiRequest): void {
  const asked = scopeOf(request);
  const [path] = splitUrl(request.url);
  const couldAnswer = ({ verb, scope, request: document }: Subject): boolean => {
    // RBAC has rules of their own for a subresource and for a URL that is no resource. Only documents hold those.
    if (request.target?.subresource !== '') return document?.split(/[ ?]/)[0] === path;
    if (scope.resource !== asked.resource || scope.group !== asked.group) return false;
    // RBAC does not look at selectors, so a refusal holds for all of them.
    const place = { ...scope, labelSelector: '', fieldSelector: '' };
    return (verb === 'list' || request.verb === 'get') && covers(place, asked);
  };
  for (const view of [...views.catalog.ownedBy(owner)]) {
    if (view.head.reply?.status !== 403 && couldAnswer(view.head.subject)) views.remove(view);
  }
}
