import { defineFilter, type Glimpse, isNamed, podsMustTrustHub, type Setup, unchanged } from '../src/filtering/api.ts';
import { adaptCniConfig, CNI_TEMPLATES } from '../src/kube/calico.ts';
import { type ConfigMap, familyOf } from '../src/kube/objects.ts';

/** Offline, Calico's IPAM cannot record a new address, so the plugin has to accept the pod's old one from the hub. */
export const calicoConfig = defineFilter({
  name: 'calicoconfig',
  summary: "Lets Calico's CNI plugin give a pod its old address again while offline.",
  resources: ['configmaps'],
  agents: ['kubelet'],
  fields: { configmaps: ['data'] },
  onlyIf: (configMap) => templateIn(configMap) !== undefined,
  enabledByDefault: servesCalico,
  refusal: (setup) =>
    servesCalico(setup) ? podsMustTrustHub(setup) : 'it needs --network-plugin=calico and --working-mode=edge',
  rewrite(configMap: ConfigMap, { hub: { host, port } }, glimpse) {
    const key = templateIn(glimpse) as string;
    const hubUrl = `https://${familyOf(host) === 'IPv6' ? `[${host}]` : host}:${port}`;
    const adapted = adaptCniConfig(configMap.data?.[key] ?? '', hubUrl);
    return adapted ? { ...configMap, data: { ...configMap.data, [key]: adapted } } : unchanged;
  },
});

export function servesCalico({ networkPlugin, workingMode }: Setup): boolean {
  return networkPlugin === 'calico' && workingMode === 'edge';
}

/** The key under which this ConfigMap has the template. */
function templateIn(configMap: Glimpse): string | undefined {
  return CNI_TEMPLATES.find(({ namespace, name }) => isNamed(configMap, namespace, name))?.key;
}
