import type { Log } from '../base/telemetry.ts';
import { type ApiClient, Informer, type InformerOptions } from '../client/informer.ts';

/** What every part of the controller works with. */
export interface ControllerContext extends ApiClient {
  readonly log: Log;
}

/** An informer that logs when it loses the cluster, and when it has it again. */
export function inform<T>(context: ControllerContext, options: Omit<InformerOptions<T>, 'failed'>): Informer<T> {
  const { url } = options;
  let failing = false;
  return new Informer(context, {
    ...options,
    changed(items, before): void {
      if (failing) context.log.info({ url }, 'following the cluster again');
      failing = false;
      options.changed(items, before);
    },
    failed({ message }): void {
      if (!failing) context.log.warn({ url, problem: message }, 'cannot follow the cluster; trying again');
      failing = true;
    },
  });
}
