import { defineFilter, isNamed, podsMustTrustHub, unchanged } from '../src/filtering/api.ts';
import type { ConfigMap } from '../src/kube/objects.ts';

/** kubeadm's kubeconfig for kube-proxy names the real server. Without one, kube-proxy goes by its environment. */
export const inClusterConfig = defineFilter({
  name: 'inclusterconfig',
  summary: "Comments out the kubeconfig in kube-proxy's ConfigMap, so that it talks to the hub.",
  resources: ['configmaps'],
  agents: ['kubelet'],
  fields: { configmaps: ['data'] },
  onlyIf: (configMap) => isNamed(configMap, 'kube-system', 'kube-proxy'),
  // Without masterservice the environment names a ClusterIP, which works only once kube-proxy runs.
  enabledByDefault: (setup) => setup.isEnabled('masterservice'),
  refusal: podsMustTrustHub,
  rewrite(configMap: ConfigMap) {
    const before = configMap.data?.['config.conf'] ?? '';
    const after = before.replace(/^([ \t]*)(?=kubeconfig:)/gm, '$1#');
    return after === before ? unchanged : { ...configMap, data: { ...configMap.data, 'config.conf': after } };
  },
});
