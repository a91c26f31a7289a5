import { flag, integer, list, type Message, map, one, pointer, time } from '../schema.ts';

const ownerReference: Message = {
  kind: one(1),
  name: one(3),
  uid: one(4),
  apiVersion: one(5),
  controller: pointer(6, flag),
  blockOwnerDeletion: pointer(7, flag),
};

/** What every stored kind has. */
export const anyObject: Message = {
  metadata: one(1, {
    name: one(1),
    generateName: one(2),
    namespace: one(3),
    uid: one(5),
    resourceVersion: one(6),
    generation: one(7, integer),
    creationTimestamp: one(8, time),
    deletionTimestamp: one(9, time),
    deletionGracePeriodSeconds: pointer(10, integer),
    labels: map(11),
    annotations: map(12),
    ownerReferences: list(13, ownerReference),
    finalizers: list(14),
  }),
};

export const listMeta: Message = { resourceVersion: one(2), continue: one(3), remainingItemCount: pointer(4, integer) };

export const status: Message = {
  metadata: one(1, listMeta),
  status: one(2),
  message: one(3),
  reason: one(4),
  details: one(5, {
    name: one(1),
    group: one(2),
    kind: one(3),
    causes: list(4, { reason: one(1), message: one(2), field: one(3) }),
    retryAfterSeconds: one(5, integer),
    uid: one(6),
  }),
  code: one(6, integer),
};

export const localReference: Message = { name: one(1) };

export const objectReference: Message = {
  kind: one(1),
  namespace: one(2),
  name: one(3),
  uid: one(4),
  apiVersion: one(5),
  resourceVersion: one(6),
  fieldPath: one(7),
};
