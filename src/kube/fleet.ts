// What a hub with `annotate-node` keeps on its Node.

import type { Node, NodeCondition } from 'kubernetes-types/core/v1.d.ts';
import type { Handler } from './handler.ts';
import { callJson } from './own-request.ts';

export const VERDICT_ANNOTATION = 'outpost/verdict';
/** The type of Yurthub's Node condition. */
const AUTONOMY = 'Autonomy';

export function autonomyConditionOf({ status }: Node): NodeCondition | undefined {
  return status?.conditions?.find(({ type }) => type === AUTONOMY);
}

/** `null` removes it. The server merges conditions by type, so `Ready` and the others stay as their authors left them. */
export function setAutonomyCondition(
  handle: Handler,
  name: string,
  condition: Omit<NodeCondition, 'type'> | null,
): Promise<Node> {
  return callJson(handle, 'PATCH', `/api/v1/nodes/${encodeURIComponent(name)}/status`, {
    signal: AbortSignal.timeout(60_000),
    headers: { 'content-type': 'application/strategic-merge-patch+json' },
    json: { status: { conditions: [{ ...(condition ?? { $patch: 'delete' }), type: AUTONOMY }] } },
  });
}
