import { SILENT } from '../base/telemetry.ts';
import type { Cached } from '../pods/references.ts';
import { Store } from '../store/store.ts';
import { Observations } from './observe/observations.ts';
import { type CacheLocation, storeOptions } from './options.ts';
import { Offline } from './read/offline.ts';
import type { Uplink } from './read/offline-watch.ts';
import { KUBELET, PodList } from './views/pod-list.ts';
import { Views } from './views/views.ts';

/** The cache as its file has it, whether or not a hub is running. It changes nothing, short of `store.purge`. */
export interface Inspection {
  readonly store: Store;
  readonly views: Views;
  /** Answers as the hub would answer kubelet offline. Watches are not for it. */
  readonly cached: Cached;
}

const ignore = (): void => {};
const NO_UPLINK: Uplink = {
  link: { online: false, onChange: () => ignore },
  handle: () => Promise.reject(new Error('no server')),
};

/** Throws where the cache cannot be read. End with `store.close()`. */
export async function inspectCache(location: CacheLocation): Promise<Inspection> {
  const options = { ...storeOptions(location), guest: true };
  const store = new Store(options, SILENT);
  const views = new Views(store, SILENT);
  await views.copies.open(() => false);
  const { problem } = store;
  if (problem) {
    await store.close();
    const hint = problem.startsWith('EACCES') ? 'only its owner can; try sudo' : problem;
    throw new Error(`cannot read the cache in ${options.directory}: ${hint}`);
  }
  const pods = new PodList(views, location.kubeletRootDir, store.table('pod-directories'), SILENT);
  const offline = new Offline({
    views,
    observations: new Observations(views, store),
    uplink: NO_UPLINK,
    isSafe: pods.isSafe.bind(pods),
  });
  return { store, views, cached: async (request) => (await offline.answer(request, KUBELET))?.response };
}
