import { type Address, defineFilter, podsMustTrustHub, unchanged } from '../src/filtering/api.ts';
import { type Container, containerPaths, type EnvVar, familyOf, type Pod, withEnv } from '../src/kube/objects.ts';

export const HOST = 'KUBERNETES_SERVICE_HOST';
export const PORT = 'KUBERNETES_SERVICE_PORT';
export const KEEP = 'outpost/keep-service-env';

/** A variable in the pod's spec beats the one that kubelet derives from the `kubernetes` Service. */
export const serviceEnv = defineFilter({
  name: 'serviceenv',
  aliases: ['serviceenvupdater'],
  summary: 'Points KUBERNETES_SERVICE_HOST and _PORT at the hub where a pod sets them itself.',
  resources: ['pods'],
  agents: ['kubelet'],
  fields: {
    pods: ['metadata.annotations', 'spec.hostNetwork', ...containerPaths('env'), ...containerPaths('envFrom.prefix')],
  },
  onlyIfContains: ({ hub }) => (hub.hostNetworkService ? undefined : ['KUBERNETES_SERVICE_']),
  orSets: containerPaths('envFrom'),
  enabledByDefault: ({ workingMode }) => workingMode !== 'cloud',
  refusal: podsMustTrustHub,
  rewrite(pod: Pod, { hub }) {
    if (pod.metadata?.annotations?.[KEEP] === 'true') return unchanged;
    const forced = pod.spec?.hostNetwork ? hub.hostNetworkService : undefined;
    const values = valuesFor(forced ?? hub);
    return withEnv(pod, (c) => (forced || setsAddress(c) ? redirect(c.env ?? [], values) : undefined)) ?? unchanged;
  },
});

function valuesFor({ host, port }: Address): Map<string, string> {
  const url = `tcp://${familyOf(host) === 'IPv6' ? `[${host}]` : host}:${port}`;
  return new Map([
    [HOST, host],
    [PORT, String(port)],
    ['KUBERNETES_PORT', url],
    ['KUBERNETES_PORT_443_TCP', url],
    ['KUBERNETES_PORT_443_TCP_ADDR', host],
  ]);
}

function setsAddress({ env = [], envFrom = [] }: Container): boolean {
  return (
    env.some(({ name }) => name === HOST || name === PORT) ||
    envFrom.some(({ prefix = '' }) => HOST.startsWith(prefix) || PORT.startsWith(prefix))
  );
}

/** `$(VAR)` sees only earlier entries, so a variable that is missing, or used before it is set, goes first. */
function redirect(env: EnvVar[], values: Map<string, string>): EnvVar[] {
  const first: EnvVar[] = [];
  for (const [name, value] of values) {
    const at = env.findIndex((entry) => entry.name === name);
    const usedEarlier = env.some((entry, i) => i < at && entry.value?.includes(`$(${name})`));
    if (at < 0 ? name === HOST || name === PORT : usedEarlier) first.push({ name, value });
  }
  const rest = env.filter(({ name }) => !first.some((entry) => entry.name === name));
  return first.concat(
    rest.map((entry) => (values.has(entry.name) ? { name: entry.name, value: values.get(entry.name) } : entry)),
  );
}
