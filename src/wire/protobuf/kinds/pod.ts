import { flag, inline, integer, list, type Message, map, one, pointer, time } from '../schema.ts';
import { anyObject, localReference } from './meta.ts';
import { volume } from './storage.ts';

const keyReference: Message = { reference: inline(1, localReference), key: one(2), optional: pointer(3, flag) };
const sourceReference: Message = { reference: inline(1, localReference), optional: pointer(2, flag) };

const envVar: Message = {
  name: one(1),
  value: one(2),
  valueFrom: one(3, {
    fieldRef: one(1, { apiVersion: one(1), fieldPath: one(2) }),
    resourceFieldRef: one(2, { containerName: one(1), resource: one(2) }),
    configMapKeyRef: one(3, keyReference),
    secretKeyRef: one(4, keyReference),
    fileKeyRef: one(5, { volumeName: one(1), path: one(2), key: one(3), optional: pointer(4, flag) }),
  }),
};

const container: Message = {
  name: one(1),
  image: one(2),
  command: list(3),
  args: list(4),
  ports: list(6, { name: one(1), hostPort: one(2, integer), containerPort: one(3, integer), protocol: one(4) }),
  env: list(7, envVar),
  imagePullPolicy: one(14),
  envFrom: list(19, { prefix: one(1), configMapRef: one(2, sourceReference), secretRef: one(3, sourceReference) }),
  restartPolicy: pointer(24),
};

const containerStatus: Message = {
  name: one(1),
  state: one(2, {
    waiting: one(1, { reason: one(1), message: one(2) }),
    running: one(2, { startedAt: one(1, time) }),
    terminated: one(3, { exitCode: pointer(1, integer), reason: one(3), finishedAt: one(6, time) }),
  }),
  ready: pointer(4, flag),
  restartCount: pointer(5, integer),
  image: one(6),
  imageID: one(7),
  containerID: one(8),
};

const toleration: Message = {
  key: one(1),
  operator: one(2),
  value: one(3),
  effect: one(4),
  tolerationSeconds: pointer(5, integer),
};

export const pod: Message = {
  ...anyObject,
  spec: one(2, {
    volumes: list(1, volume),
    containers: list(2, container),
    restartPolicy: one(3),
    dnsPolicy: one(6),
    nodeSelector: map(7),
    serviceAccountName: one(8),
    nodeName: one(10),
    hostNetwork: one(11, flag),
    imagePullSecrets: list(15, localReference),
    schedulerName: one(19),
    initContainers: list(20, container),
    automountServiceAccountToken: pointer(21, flag),
    tolerations: list(22, toleration),
    runtimeClassName: pointer(29),
    enableServiceLinks: pointer(30, flag),
    ephemeralContainers: list(34, { common: inline(1, container), targetContainerName: one(2) }),
    resourceClaims: list(39, { name: one(1), resourceClaimName: pointer(3) }),
  }),
  status: one(3, {
    phase: one(1),
    conditions: list(2, {
      type: one(1),
      status: one(2),
      lastTransitionTime: one(4, time),
      reason: one(5),
      message: one(6),
    }),
    message: one(3),
    reason: one(4),
    hostIP: one(5),
    podIP: one(6),
    startTime: one(7, time),
    containerStatuses: list(8, containerStatus),
    initContainerStatuses: list(10, containerStatus),
    nominatedNodeName: one(11),
    podIPs: list(12, { ip: one(1) }),
    resourceClaimStatuses: list(15, { name: one(1), resourceClaimName: pointer(2) }),
  }),
};
