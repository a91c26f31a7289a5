import { durationAnnotation, edgeLabel, poolLabel } from './controller.ts';

/** How a node differs from a healthy one. */
export interface Shop {
  pool?: string;
  autonomy?: string;
  /** Changes to the hub's report; or the annotation's whole text; or null for none. */
  report?: object | string | null;
  /** Seconds since the cluster took it for silent, and tainted it. */
  silentFor?: number;
}

const UNREACHABLE = 'node.kubernetes.io/unreachable';

/** An edge Node, as its hub, kubelet and kube-controller-manager would have left it at that date. */
export function shopNode(
  name: string,
  { pool, autonomy = '72h', report = {}, silentFor }: Shop = {},
  date = Date.now(),
): any {
  const time = (seconds: number) => new Date(date + seconds * 1000).toISOString().replace(/\.\d+/, '');
  const healthy = {
    version: '0.1.0',
    offlineReboot: 'ready',
    reasons: [],
    since: time(0),
    certificateExpires: time(300 * 86_400),
    disk: 'ok',
  };
  const verdict = typeof report === 'string' ? report : JSON.stringify({ ...healthy, ...report });
  const silent = silentFor !== undefined;
  const since = time(-(silentFor ?? 0));
  return {
    apiVersion: 'v1',
    kind: 'Node',
    metadata: {
      name,
      labels: { ...edgeLabel, ...(pool && { [poolLabel]: pool }) },
      annotations: { [durationAnnotation]: autonomy, ...(report !== null && { 'outpost/verdict': verdict }) },
    },
    spec: { taints: silent ? [{ key: UNREACHABLE, effect: 'NoExecute', timeAdded: since }] : [] },
    status: { conditions: [{ type: 'Ready', status: silent ? 'Unknown' : 'True', lastTransitionTime: since }] },
  };
}

/** A pod's tolerations for so many seconds of silence, or for ever. */
export function tolerating(tolerationSeconds?: number) {
  return [{ key: UNREACHABLE, operator: 'Exists', effect: 'NoExecute', tolerationSeconds }];
}
