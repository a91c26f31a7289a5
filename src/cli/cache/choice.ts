import type { View } from '../../cache/views/view.ts';
import { agentOf, qualifiedName } from '../../kube/request.ts';

/** Which views a command is about. What is not given does not narrow it. */
export interface Choice {
  readonly resource?: string;
  readonly namespace?: string;
  readonly agent?: string;
}

const SHORT_NAMES = new Map([
  ['po', 'pods'],
  ['svc', 'services'],
  ['cm', 'configmaps'],
  ['no', 'nodes'],
  ['ns', 'namespaces'],
  ['ep', 'endpoints'],
  ['pv', 'persistentvolumes'],
  ['pvc', 'persistentvolumeclaims'],
]);

/** Sorted by resource. With a namespace, the views of all namespaces are among them. */
export function chosen(views: readonly View[], { resource, namespace, agent }: Choice): View[] {
  const given = resource?.toLowerCase() ?? '';
  const wanted = SHORT_NAMES.get(given) ?? given;
  return views
    .filter(({ head }) => {
      const { scope } = head.subject;
      const names = [scope.resource, qualifiedName(scope), head.type?.kind.toLowerCase(), resourceOf(head)];
      return (
        (wanted === '' || names.includes(wanted)) &&
        (namespace === undefined || scope.namespace === '' || scope.namespace === namespace) &&
        (agent === undefined || [agent, agentOf(agent)].includes(head.subject.agent))
      );
    })
    .sort((a, b) => resourceOf(a.head).localeCompare(resourceOf(b.head)) || (a.id < b.id ? -1 : 1));
}

export function resourceOf({ subject }: View['head']): string {
  return qualifiedName(subject.scope) || 'discovery';
}
