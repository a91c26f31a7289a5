import { defineFilter, unchanged } from '../src/filtering/api.ts';
import type { ConfigMap } from '../src/kube/objects.ts';

/** kubelet mounts this ConfigMap's `ca.crt` beside every service account token. */
export const rootCa = defineFilter({
  name: 'rootca',
  summary: "Adds the hub's own CA to kube-root-ca.crt, so that pods trust the hub.",
  resources: ['configmaps'],
  agents: ['kubelet'],
  fields: { configmaps: ['data'] },
  onlyIf: ({ meta }) => meta.name === 'kube-root-ca.crt',
  rewrite(configMap: ConfigMap, { hub }) {
    const bundle = configMap.data?.['ca.crt'];
    if (!hub.localCa || bundle === undefined || bundle.includes(hub.localCa)) return unchanged;
    const separator = bundle === '' || bundle.endsWith('\n') ? '' : '\n';
    return { ...configMap, data: { ...configMap.data, 'ca.crt': bundle + separator + hub.localCa } };
  },
});
