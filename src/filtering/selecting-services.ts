import type { Handler } from '../kube/handler.ts';
import type { Pod, Service } from '../kube/objects.ts';
import { ownRequest } from '../kube/own-request.ts';
import { pathOf } from '../kube/request.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse, frameList } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { SlicePort } from './api.ts';

const podFields = fields<Pod>(['spec.containers.ports', 'spec.initContainers.ports']);
const serviceFields = fields<Service>(['spec.selector', 'spec.ports']);

/** By name, the Services that select a pod, with the ports that their EndpointSlices would give it. */
export async function servicesSelecting(
  pod: RawObject,
  next: Handler,
  signal: AbortSignal,
): Promise<Record<string, SlicePort[]>> {
  const url = pathOf({ group: '', version: 'v1', resource: 'services', namespace: pod.namespace });
  const response = await next(ownRequest('GET', url, { signal, headers: { accept: contentTypeOf('protobuf') } }));
  const { containers = [], initContainers = [] } = podFields.read(pod).spec ?? {};
  const declared = [...containers, ...initContainers].flatMap(({ ports = [] }) => ports);
  const found: Record<string, SlicePort[]> = {};
  await frameList(await bufferResponse(response))?.body.read((batch) => {
    for (const service of batch) {
      const { selector = {}, ports = [] } = serviceFields.read(service).spec ?? {};
      const wanted = Object.entries(selector);
      if (wanted.length === 0 || wanted.some(([key, value]) => pod.label(key) !== value)) continue;
      found[service.meta.name] = ports.flatMap(({ name = '', protocol = 'TCP', targetPort }) => {
        const named = declared.find((it) => it.name === targetPort && it.protocol === protocol);
        const port = typeof targetPort === 'number' ? targetPort : named?.containerPort;
        return port ? [{ name, protocol, port }] : [];
      });
    }
  });
  return found;
}
