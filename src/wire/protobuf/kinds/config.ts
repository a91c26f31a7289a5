import { base64, flag, integer, list, type Message, map, one, pointer, time } from '../schema.ts';
import { anyObject } from './meta.ts';

export const configMap: Message = {
  ...anyObject,
  data: map(2),
  binaryData: map(3, base64),
  immutable: pointer(4, flag),
};

export const secret: Message = { ...anyObject, data: map(2, base64), type: one(3), immutable: pointer(5, flag) };

export const tokenRequest: Message = {
  ...anyObject,
  spec: one(2, {
    audiences: list(1),
    boundObjectRef: one(3, { kind: one(1), apiVersion: one(2), name: one(3), uid: one(4) }),
    expirationSeconds: pointer(4, integer),
  }),
  status: one(3, { token: one(1), expirationTimestamp: one(2, time) }),
};

export const node: Message = {
  ...anyObject,
  spec: one(2, {
    podCIDR: one(1),
    unschedulable: one(4, flag),
    taints: list(5, { key: one(1), value: one(2), effect: one(3), timeAdded: one(4, time) }),
    podCIDRs: list(7),
  }),
  status: one(3, {
    conditions: list(4, { type: one(1), status: one(2), lastTransitionTime: one(4, time), reason: one(5) }),
    addresses: list(5, { type: one(1), address: one(2) }),
    images: list(8, { names: list(1) }),
  }),
};

export const namespace: Message = { ...anyObject, status: one(3, { phase: one(1) }) };
