import { flag, integer, integerOrString, list, type Message, map, one, pointer } from '../schema.ts';
import { anyObject, objectReference } from './meta.ts';

export const service: Message = {
  ...anyObject,
  spec: one(2, {
    ports: list(1, {
      name: one(1),
      protocol: one(2),
      port: one(3, integer),
      targetPort: one(4, integerOrString),
      nodePort: one(5, integer),
      appProtocol: pointer(6),
    }),
    selector: map(2),
    clusterIP: one(3),
    type: one(4),
    publishNotReadyAddresses: one(13, flag),
    ipFamilyPolicy: pointer(17),
    clusterIPs: list(18),
    ipFamilies: list(19),
  }),
};

export const endpointSlice: Message = {
  ...anyObject,
  endpoints: list(2, {
    addresses: list(1),
    conditions: one(2, { ready: pointer(1, flag), serving: pointer(2, flag), terminating: pointer(3, flag) }),
    hostname: pointer(3),
    targetRef: one(4, objectReference),
    deprecatedTopology: map(5),
    nodeName: pointer(6),
    zone: pointer(7),
    hints: one(8, { forZones: list(1, { name: one(1) }), forNodes: list(2, { name: one(1) }) }),
  }),
  ports: list(3, { name: pointer(1), protocol: pointer(2), port: pointer(3, integer), appProtocol: pointer(4) }),
  addressType: one(4),
};

const address: Message = { ip: one(1), targetRef: one(2, objectReference), hostname: one(3), nodeName: pointer(4) };

export const endpoints: Message = {
  ...anyObject,
  subsets: list(2, {
    addresses: list(1, address),
    notReadyAddresses: list(2, address),
    ports: list(3, { name: one(1), port: one(2, integer), protocol: one(3), appProtocol: pointer(4) }),
  }),
};
