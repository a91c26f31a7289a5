import type { Clock } from '../base/clock.ts';
import { SILENT } from '../base/telemetry.ts';
import type { Cached } from '../pods/references.ts';
import { type StoreLocation, storeOptions } from '../store/protocol.ts';
import { Store } from '../store/store.ts';
import { Observations } from './observe/observations.ts';
import { Offline } from './read/offline.ts';
import { PodList } from './views/pod-list.ts';
import { Views } from './views/views.ts';

/** Enough to read the cache. */
export interface CacheLocation extends StoreLocation {
  readonly kubeletRootDir: string;
}

/** The cache as its file has it, whether or not a hub is running. It changes nothing, short of `store.purge`. */
export interface Inspection {
  readonly store: Store;
  readonly views: Views;
  /** Answers as the hub would answer kubelet offline. Watches are not for it. */
  readonly cached: Cached;
}

/** Throws where the cache cannot be read. End with `store.close()`. */
export async function inspectCache(location: CacheLocation, clock: Clock): Promise<Inspection> {
  const options = { ...storeOptions(location), guest: true };
  const store = new Store(options, SILENT, clock);
  const views = new Views(store, SILENT, clock, () => false);
  await views.open();
  const { problem } = store;
  if (problem) {
    await store.close();
    const hint = problem.startsWith('EACCES') ? 'only its owner can; try sudo' : problem;
    throw new Error(`cannot read the cache in ${options.directory}: ${hint}`);
  }
  const podList = new PodList(views, store, location.kubeletRootDir, SILENT);
  const link = { online: false, onChange: () => (): void => {} };
  const offline = new Offline({ views, observations: new Observations(views, store), podList, link, clock });
  return { store, views, cached: offline.cached };
}
