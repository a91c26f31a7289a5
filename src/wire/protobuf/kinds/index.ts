import type { TypeMeta } from '../../encoding.ts';
import type { Message } from '../schema.ts';
import { configMap, namespace, node, secret, tokenRequest } from './config.ts';
import { lease } from './coordination.ts';
import { anyObject, status } from './meta.ts';
import { endpointSlice, endpoints, service } from './network.ts';
import { pod } from './pod.ts';
import { persistentVolume, persistentVolumeClaim } from './storage.ts';

/** The field numbers that the hub needs, from the `generated.proto` files of k8s.io/api. They never change. */
const KINDS = new Map<string, readonly [apiVersion: string, message: Message]>([
  ['ConfigMap', ['v1', configMap]],
  ['Endpoints', ['v1', endpoints]],
  ['EndpointSlice', ['discovery.k8s.io/v1', endpointSlice]],
  ['Lease', ['coordination.k8s.io/v1', lease]],
  ['Namespace', ['v1', namespace]],
  ['Node', ['v1', node]],
  ['PersistentVolume', ['v1', persistentVolume]],
  ['PersistentVolumeClaim', ['v1', persistentVolumeClaim]],
  ['Pod', ['v1', pod]],
  ['Secret', ['v1', secret]],
  ['Service', ['v1', service]],
  ['Status', ['v1', status]],
  ['TokenRequest', ['authentication.k8s.io/v1', tokenRequest]],
]);

export function messageOf({ apiVersion, kind }: TypeMeta): Message {
  const known = KINDS.get(kind);
  return known?.[0] === apiVersion ? known[1] : anyObject;
}
