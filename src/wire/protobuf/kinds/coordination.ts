import { integer, type Message, microTime, one, pointer } from '../schema.ts';
import { anyObject } from './meta.ts';

export const lease: Message = {
  ...anyObject,
  spec: one(2, {
    holderIdentity: pointer(1),
    leaseDurationSeconds: pointer(2, integer),
    acquireTime: one(3, microTime),
    renewTime: one(4, microTime),
    leaseTransitions: pointer(5, integer),
    strategy: pointer(6),
    preferredHolder: pointer(7),
  }),
};
