import { flag, list, type Message, one, time } from '../schema.ts';
import { anyObject } from './meta.ts';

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
