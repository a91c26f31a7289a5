import { flag, inline, integer, list, type Message, one, pointer } from '../schema.ts';
import { anyObject, localReference, objectReference } from './meta.ts';

const projection: Message = {
  reference: inline(1, localReference),
  items: list(2, { key: one(1), path: one(2) }),
  optional: pointer(4, flag),
};
const secretReference: Message = { name: one(1), namespace: one(2) };

export const volume: Message = {
  name: one(1),
  source: inline(2, {
    hostPath: one(1, { path: one(1) }),
    emptyDir: one(2, {}),
    secret: one(6, { secretName: one(1), optional: pointer(4, flag) }),
    nfs: one(7, { server: one(1) }),
    iscsi: one(8, { secretRef: one(10, localReference) }),
    persistentVolumeClaim: one(10, { claimName: one(1) }),
    rbd: one(11, { secretRef: one(7, localReference) }),
    flexVolume: one(12, { secretRef: one(3, localReference) }),
    cinder: one(13, { secretRef: one(4, localReference) }),
    cephfs: one(14, { secretRef: one(5, localReference) }),
    azureFile: one(18, { secretName: one(1) }),
    configMap: one(19, projection),
    scaleIO: one(25, { secretRef: one(3, localReference) }),
    projected: one(26, {
      sources: list(1, {
        secret: one(1, projection),
        configMap: one(3, projection),
        serviceAccountToken: one(4, { audience: one(1), expirationSeconds: pointer(2, integer), path: one(3) }),
        podCertificate: one(6, { signerName: one(1) }),
      }),
    }),
    storageos: one(27, { secretRef: one(5, localReference) }),
    csi: one(28, { driver: one(1), nodePublishSecretRef: one(5, localReference) }),
    ephemeral: one(29, {}),
    image: one(30, { reference: one(1), pullPolicy: one(2) }),
  }),
};

export const persistentVolumeClaim: Message = {
  ...anyObject,
  spec: one(2, { volumeName: one(3), storageClassName: pointer(5) }),
  status: one(3, { phase: one(1) }),
};

export const persistentVolume: Message = {
  ...anyObject,
  spec: one(2, {
    source: inline(2, {
      hostPath: one(3, { path: one(1) }),
      nfs: one(5, { server: one(1) }),
      rbd: one(6, { secretRef: one(7, secretReference) }),
      iscsi: one(7, { secretRef: one(10, secretReference) }),
      cinder: one(8, { secretRef: one(4, secretReference) }),
      cephfs: one(9, { secretRef: one(5, secretReference) }),
      flexVolume: one(12, { secretRef: one(3, secretReference) }),
      azureFile: one(13, { secretName: one(1), secretNamespace: pointer(4) }),
      scaleIO: one(19, { secretRef: one(3, secretReference) }),
      local: one(20, { path: one(1) }),
      storageos: one(21, { secretRef: one(5, objectReference) }),
      csi: one(22, {
        driver: one(1),
        volumeHandle: one(2),
        controllerPublishSecretRef: one(6, secretReference),
        nodeStageSecretRef: one(7, secretReference),
        nodePublishSecretRef: one(8, secretReference),
        controllerExpandSecretRef: one(9, secretReference),
        nodeExpandSecretRef: one(10, secretReference),
      }),
    }),
    claimRef: one(4, objectReference),
  }),
};
