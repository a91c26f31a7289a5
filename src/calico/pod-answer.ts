import type { ApiResponse } from '../kube/handler.ts';
import type { Pod } from '../kube/objects.ts';
import type { RequestInfo } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse, objectIn } from '../wire/framing.ts';

const podFields = fields<Pod>([
  'metadata.uid',
  'metadata.annotations',
  'spec.nodeName',
  'spec.hostNetwork',
  'status.phase',
  'status.podIPs',
]);

export function isPodGet({ verb, target }: RequestInfo): boolean {
  return verb === 'get' && target?.group === '' && target.resource === 'pods' && target.subresource === '';
}

/**
 * The Pod in a response, with the annotations that `changesTo` gives set or, where undefined, removed. Unlike a filter,
 * it throws where it cannot read the Pod: the plugin must not act on one that has not been checked.
 */
export async function withAnnotations(
  response: ApiResponse,
  changesTo: (pod: Pod) => Record<string, string | undefined>,
): Promise<ApiResponse> {
  const whole = await bufferResponse(response);
  const body = objectIn(whole, (object) => {
    const pod = podFields.read(object);
    const entries = Object.entries({ ...pod.metadata?.annotations, ...changesTo(pod) });
    const annotations = Object.fromEntries(
      entries.filter((entry): entry is [string, string] => entry[1] !== undefined),
    );
    if (!pod.metadata?.annotations && Object.keys(annotations).length === 0) return whole.body;
    const changed = podFields.write(object, pod, { ...pod, metadata: { ...pod.metadata, annotations } });
    return changed === object ? whole.body : changed.standalone();
  });
  if (!body) throw new StatusError(502, 'BadGateway', "outpost cannot read the Pod that Calico's CNI plugin asked for");
  return { ...whole, body };
}
