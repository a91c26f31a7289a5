import { defineFilter, type Hub, unchanged } from '../src/filtering/api.ts';
import { type Container, containerPaths, type EnvVar, type Pod, withEnv } from '../src/kube/objects.ts';
import { HOST, KEEP } from './serviceenv.ts';

/** Go reads the first that is not empty, and curl the second before the first. */
const NO_PROXY = ['NO_PROXY', 'no_proxy'];
const PROXY = /^(https?|all)_proxy$/i;

type WithData = { data?: Record<string, string> };

/** A company's proxy cannot reach the hub. What `envFrom` supplies is known only in its ConfigMap or Secret. */
export const noProxy = defineFilter<Pod | WithData>({
  name: 'noproxy',
  summary: "Adds the hub's address to NO_PROXY, so that a container does not ask its proxy for it.",
  resources: ['pods', 'configmaps', 'secrets'],
  agents: ['kubelet'],
  fields: {
    pods: ['metadata.annotations', 'spec.hostNetwork', ...containerPaths('env'), ...containerPaths('envFrom.prefix')],
    configmaps: ['data'],
    secrets: ['data'],
  },
  onlyIfContains: ({ resource }) => (resource === 'pods' ? ['_PROXY', '_proxy'] : NO_PROXY),
  enabledByDefault: (setup) => ['masterservice', 'serviceenv', 'inclusterconfig'].some(setup.isEnabled),
  rewrite(object, { resource, hub }) {
    if (resource !== 'pods') return exemptInData(object as WithData, resource === 'secrets' ? 'base64' : 'utf8', hub);
    const pod = object as Pod;
    return withEnv(pod, (container) => exemptInEnv(container, hostFor(pod, container, hub))) ?? unchanged;
  },
});

/** Where the other filters have sent this container. */
function hostFor({ metadata, spec }: Pod, { env = [] }: Container, hub: Hub): string | undefined {
  if (metadata?.annotations?.[KEEP] !== 'true') return ((spec?.hostNetwork && hub.hostNetworkService) || hub).host;
  return env.find(({ name, value }) => name === HOST && value === hub.apiServer?.host)?.value;
}

function exemptInEnv({ env = [], envFrom = [] }: Container, host: string | undefined): EnvVar[] | undefined {
  if (!host) return undefined;
  const isSet = ({ value, valueFrom }: EnvVar): boolean => Boolean(value || valueFrom);
  const lists = NO_PROXY.flatMap((name) => env.findLast((entry) => entry.name === name) ?? []).filter(isSet);
  if (lists.length === 0) {
    if (!env.some((entry) => PROXY.test(entry.name) && isSet(entry))) return undefined;
    // kubelet leaves a reference to an unset variable as it is, and it then matches no host.
    const inherited = envFrom.length > 0 ? NO_PROXY.map((name) => `$(${name})`) : [];
    const [first, second] = NO_PROXY as [string, string];
    return [...env, { name: first, value: [...inherited, host].join(',') }, { name: second, value: `$(${first})` }];
  }
  const extended = env.flatMap((entry): EnvVar[] => {
    if (!lists.includes(entry)) return [entry];
    const { name, value = '', valueFrom } = entry;
    if (!valueFrom) return [withHost(value, host) === value ? entry : { name, value: withHost(value, host) }];
    // Of two entries with one name the later wins, and it can refer to the earlier.
    return [entry, { name, value: `$(${name}),${host}` }];
  });
  return extended.some((entry, i) => entry !== env[i]) ? extended : undefined;
}

function exemptInData(object: WithData, encoding: BufferEncoding, hub: Hub): WithData | typeof unchanged {
  const hosts = [hub.host, hub.hostNetworkService?.host ?? hub.host];
  const changes = NO_PROXY.flatMap((key) => {
    const before = Buffer.from(object.data?.[key] ?? '', encoding).toString();
    const after = before && hosts.reduce(withHost, before);
    return after === before ? [] : [[key, Buffer.from(after).toString(encoding)]];
  });
  return changes.length > 0 ? { ...object, data: { ...object.data, ...Object.fromEntries(changes) } } : unchanged;
}

function withHost(list: string, host: string): string {
  const isExempt = list.trim() === '*' || list.split(/[\s,]+/).includes(host);
  return isExempt ? list : `${list.replace(/[\s,]+$/, '')},${host}`;
}
