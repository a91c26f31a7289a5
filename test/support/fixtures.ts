/** The name that a managed cluster's webhook writes into pods. `.invalid` never resolves. */
export const publicName = 'api.cluster.invalid';

export const injectedEnv = [
  { name: 'KUBERNETES_SERVICE_HOST', value: publicName },
  { name: 'KUBERNETES_SERVICE_PORT', value: '443' },
];

export interface Metadata {
  name: string;
  namespace?: string;
  labels?: Record<string, string>;
  annotations?: Record<string, string>;
}

export function times<T>(count: number, make: (index: number) => T) {
  return Array.from({ length: count }, (_, index) => make(index));
}

export function node(metadata: Metadata, spec: object = {}) {
  return { apiVersion: 'v1', kind: 'Node', metadata, spec };
}

export function configMap(metadata: Metadata, data: Record<string, string> = { key: 'value' }) {
  return { apiVersion: 'v1', kind: 'ConfigMap', metadata, data };
}

export function secret(metadata: Metadata, stringData: Record<string, string> = { key: 'value' }) {
  return { apiVersion: 'v1', kind: 'Secret', metadata, stringData };
}

/** As a Deployment would make it: about 4 KB of JSON once stored. `env` is added to its container's, the rest to `spec`. */
export function pod(metadata: Metadata, { env = [], ...spec }: { env?: object[]; [field: string]: unknown } = {}) {
  const probe = (path: string) => ({ httpGet: { path, port: 'http' }, periodSeconds: 10 });
  const container = {
    name: 'app',
    image: 'registry.example/shop/checkout:2.14.1',
    args: ['--listen=:8080', '--log-format=json'],
    ports: [{ name: 'http', containerPort: 8080 }],
    env: [
      { name: 'LOG_LEVEL', value: 'info' },
      { name: 'POD_NAME', valueFrom: { fieldRef: { fieldPath: 'metadata.name' } } },
      ...env,
    ],
    resources: { requests: { cpu: '50m', memory: '64Mi' }, limits: { memory: '256Mi' } },
    readinessProbe: probe('/ready'),
    livenessProbe: probe('/live'),
    volumeMounts: [{ name: 'scratch', mountPath: '/tmp' }],
  };
  return {
    apiVersion: 'v1',
    kind: 'Pod',
    metadata: { labels: { app: 'checkout', 'pod-template-hash': '7d9c5b6f48' }, ...metadata },
    spec: { containers: [container], volumes: [{ name: 'scratch', emptyDir: {} }], ...spec },
  };
}

export function service(metadata: Metadata, spec: object = {}) {
  return {
    apiVersion: 'v1',
    kind: 'Service',
    metadata: { labels: { app: metadata.name }, ...metadata },
    spec: { selector: { app: metadata.name }, ports: [{ name: 'http', port: 80, targetPort: 8080 }], ...spec },
  };
}

/** A ready endpoint of a pod on a node. */
export function endpoint(
  address: string,
  nodeName?: string,
  podRef?: { namespace?: string; name: string; uid?: string },
) {
  return {
    addresses: [address],
    conditions: { ready: true, serving: true, terminating: false },
    nodeName,
    targetRef: podRef && { kind: 'Pod', namespace: podRef.namespace, name: podRef.name, uid: podRef.uid },
  };
}

/** It belongs to the Service of the same name, unless its labels say otherwise. */
export function endpointSlice(
  metadata: Metadata,
  endpoints: object[] = times(3, (index) =>
    endpoint(`10.244.${index}.10`, `node-${index}`, {
      namespace: metadata.namespace,
      name: `${metadata.name}-${index}`,
    }),
  ),
) {
  return {
    apiVersion: 'discovery.k8s.io/v1',
    kind: 'EndpointSlice',
    metadata: { ...metadata, labels: { 'kubernetes.io/service-name': metadata.name, ...metadata.labels } },
    addressType: 'IPv4',
    endpoints,
    ports: [{ name: 'http', port: 8080, protocol: 'TCP' }],
  };
}
