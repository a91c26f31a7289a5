import { configMap, endpoint, endpointSlice, node, pod, secret, service, unique } from '../support/index.ts';

const secretRef = { name: 'credentials' };
const optional = { name: 'settings', optional: false };
const since = '2026-03-01T12:00:00Z';

/** The volume plugins that name a Secret, with the fields that the server insists on. */
function plugins(secretRef: object) {
  return [
    { hostPath: { path: '/data' } },
    { nfs: { server: 'nas', path: '/data' } },
    { iscsi: { targetPortal: 'nas:3260', iqn: 'iqn.2001-04.com.example:disk', lun: 0, secretRef } },
    { rbd: { monitors: ['nas'], image: 'disk', secretRef } },
    { cephfs: { monitors: ['nas'], secretRef } },
    { cinder: { volumeID: 'disk', secretRef } },
    { flexVolume: { driver: 'example/disk', secretRef } },
    { scaleIO: { gateway: 'nas', system: 'one', volumeName: 'disk', secretRef } },
    { storageos: { volumeName: 'disk', secretRef } },
    { azureFile: { secretName: 'credentials', shareName: 'disk' } },
  ];
}

/** Objects that between them set the fields of the protobuf table. */
export function everyField(namespace: string): any[] {
  const ownerReferences = [
    { apiVersion: 'v1', kind: 'Node', name: 'n', uid: 'u', controller: true, blockOwnerDeletion: false },
  ];
  const metadata = { namespace, name: 'full', generateName: 'full-', annotations: { note: 'é<' }, ownerReferences };
  const claim = { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '1Gi' } } };
  const inNamespace = { ...secretRef, namespace };
  const address = { ip: '10.0.0.1', hostname: 'a', nodeName: 'n', targetRef: { kind: 'Pod', name: 'a', uid: 'u' } };
  const container = {
    image: 'app',
    command: ['sh', ''],
    ports: [{ containerPort: 81, hostPort: 81 }],
    envFrom: [{ prefix: 'A', configMapRef: optional }, { secretRef: optional }],
    env: [
      { name: 'EMPTY', value: '' },
      { name: 'A', valueFrom: { configMapKeyRef: { ...optional, key: 'a' } } },
      { name: 'B', valueFrom: { secretKeyRef: { ...optional, key: 'b' } } },
      { name: 'C', valueFrom: { resourceFieldRef: { containerName: 'app', resource: 'limits.cpu' } } },
    ],
  };
  const volumes = [
    { secret: { secretName: 'credentials', optional: true } },
    { configMap: optional },
    { persistentVolumeClaim: { claimName: 'full' } },
    { projected: { sources: [{ secret: optional }, { configMap: optional }] } },
    { csi: { driver: 'disk.example', nodePublishSecretRef: secretRef } },
    ...plugins(secretRef),
  ];
  const csi = Object.fromEntries(
    ['controllerPublish', 'nodeStage', 'nodePublish', 'controllerExpand', 'nodeExpand'].map((step) => [
      `${step}SecretRef`,
      { namespace, name: step.toLowerCase() },
    ]),
  );
  const conditions = [{ type: 'Ready', status: 'True', lastTransitionTime: since, reason: 'Fine' }];
  return [
    {
      ...pod(metadata, {
        initContainers: [{ name: 'init', ...container }],
        volumes: [{ name: 'scratch', emptyDir: {} }, ...volumes.map((source, i) => ({ name: `v${i}`, ...source }))],
        imagePullSecrets: [secretRef],
        nodeSelector: { zone: 'a' },
        nodeName: 'n',
        hostNetwork: true,
        automountServiceAccountToken: true,
        tolerations: [{ key: 'a', value: 'b', effect: 'NoExecute', tolerationSeconds: -1 }],
      }),
      status: {
        phase: 'Running',
        reason: 'Why',
        message: 'because',
        conditions,
        hostIP: '10.0.0.1',
        podIPs: [{ ip: '10.0.0.1' }],
        startTime: since,
        containerStatuses: [
          { waiting: { reason: 'Why', message: 'because' } },
          { running: { startedAt: since } },
          { terminated: { exitCode: 0, reason: 'Completed', finishedAt: since } },
        ].map((state, i) => ({
          name: `c${i}`,
          state,
          ready: i === 1,
          restartCount: i,
          image: 'a',
          imageID: 'b',
          containerID: 'c://d',
        })),
      },
    },
    service(metadata, {
      type: 'NodePort',
      publishNotReadyAddresses: true,
      ports: [
        { name: 'a', port: 80, targetPort: 'http', appProtocol: 'h2c' },
        { name: 'b', port: 81 },
      ],
    }),
    endpointSlice(metadata, [
      { ...endpoint('10.0.0.1', 'n', { namespace, name: 'a', uid: 'u' }), hostname: 'a', zone: 'z' },
      { addresses: ['10.0.0.2'], hints: { forZones: [{ name: 'z' }], forNodes: [{ name: 'n' }] } },
    ]),
    {
      apiVersion: 'v1',
      kind: 'Endpoints',
      metadata,
      subsets: [
        {
          addresses: [address],
          notReadyAddresses: [{ ip: '10.0.0.2' }],
          ports: [{ name: 'a', port: 80, appProtocol: 'h2c' }],
        },
      ],
    },
    { ...configMap(metadata, { a: '', b: 'é' }), binaryData: { c: 'AP8=' }, immutable: false },
    { ...secret(metadata), immutable: true },
    {
      ...node(
        { name: unique('wire') },
        {
          podCIDRs: ['10.1.0.0/24'],
          unschedulable: true,
          taints: [{ key: 'a', value: 'b', effect: 'NoExecute', timeAdded: since }],
        },
      ),
      status: { conditions, addresses: [{ type: 'InternalIP', address: '10.0.0.1' }], images: [{ names: ['app'] }] },
    },
    {
      apiVersion: 'v1',
      kind: 'PersistentVolumeClaim',
      metadata,
      spec: { ...claim, volumeName: 'v', storageClassName: '' },
    },
    ...[...plugins(inNamespace), { csi: { driver: 'disk.example', volumeHandle: 'h', ...csi } }].map((source) => ({
      apiVersion: 'v1',
      kind: 'PersistentVolume',
      metadata: { name: unique('wire') },
      spec: { accessModes: claim.accessModes, capacity: { storage: '1Gi' }, claimRef: inNamespace, ...source },
    })),
  ];
}
