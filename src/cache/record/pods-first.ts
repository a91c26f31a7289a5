import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../../base/clock.ts';
import type { ApiRequest, ApiResponse } from '../../kube/handler.ts';
import type { Store } from '../../store/store.ts';
import { ListBody } from '../../wire/list.ts';
import { endsInitialEvents, WatchBody, type WatchEvent } from '../../wire/watch.ts';
import type { PodList } from '../views/pod-list.ts';
import { KUBELET, selectsNodesPods } from '../views/view-key.ts';

/** The longest that a slow disk may delay a pod's start or end, and a list, which holds up all pods. */
const HOLD_MS = { event: 3000, list: 750 };
const POLL_MS = 20;

/**
 * Tells kubelet of a new or deleted pod only once the stored list has that change. Otherwise a loss of
 * power could leave kubelet with a pod that the list lacks, and such a list is not served.
 */
export function podsFirst(
  pods: PodList,
  store: Store,
  clock: Clock,
): (request: ApiRequest, response: ApiResponse) => ApiResponse {
  /** The list did not catch up in time. Until it does, waiting would only delay every pod. */
  let lagging = false;

  async function hold(resourceVersion: string, uids: string[], kind: keyof typeof HOLD_MS): Promise<void> {
    const deadline = clock.now() + HOLD_MS[kind];
    const left = (): number => (store.problem ? 0 : deadline - clock.now());
    // After a gap in the watch the recorder is listing the pods again.
    while (!pods.hasReached(resourceVersion) && !lagging && left() > 0) await sleep(POLL_MS);
    lagging = !pods.hasReached(resourceVersion);
    if (lagging) return;
    const isNew = pods.noteGiven(uids) || pods.view?.storedBytes === 0;
    if (left() <= 0 || (kind === 'list' && !isNew)) return;
    // The store reports its own failures, and they never fail a request.
    await Promise.race([store.flushVital().catch(() => {}), sleep(left(), undefined, { ref: false })]);
  }

  function heldList(body: ListBody): ListBody {
    const uids: string[] = [];
    return body.observe({
      items: (batch): void => {
        for (const { meta } of batch) uids.push(meta.uid);
      },
      end: (head): Promise<void> | undefined =>
        head.continue === '' ? hold(head.resourceVersion, uids, 'list') : undefined,
    });
  }

  /** kubelet acts on the initial events of a streaming list only at their end. */
  async function* heldEvents(events: AsyncIterable<WatchEvent[]>, initial: boolean): AsyncGenerator<WatchEvent[]> {
    let uids: string[] = [];
    for await (const batch of events) {
      let resourceVersion: string | undefined;
      for (const event of batch) {
        const joinsOrLeaves = event.type === 'ADDED' || event.type === 'DELETED';
        if (joinsOrLeaves) uids.push(event.object.meta.uid);
        if (initial ? !endsInitialEvents(event) : !joinsOrLeaves) continue;
        initial = false;
        resourceVersion = event.object.meta.resourceVersion;
      }
      if (resourceVersion !== undefined) {
        await hold(resourceVersion, uids, 'event');
        uids = [];
      }
      yield batch;
    }
  }

  return (request, response) => {
    const { body } = response;
    if (body instanceof ListBody) return { ...response, body: heldList(body) };
    if (!(body instanceof WatchBody)) return response;
    const events = heldEvents(body.events, request.options.sendInitialEvents === true);
    return { ...response, body: new WatchBody(body.encoding, events) };
  };
}

export function isKubeletsPodRead(request: ApiRequest): boolean {
  const { caller, agent, verb, target } = request;
  if (target?.resource !== 'pods' || caller.kind !== 'node' || agent !== KUBELET.agent) return false;
  return (verb === 'list' || verb === 'watch') && selectsNodesPods(request.query);
}
