import { eventually, type Hub, outpost } from '../../support/index.ts';

/** The views as the file on disk has them. */
export async function storedViews(hub: Hub): Promise<any[]> {
  return JSON.parse((await outpost(['cache', 'ls', '--root-dir', hub.rootDir, '-o', 'json'])).stdout);
}

export async function cutLink(hub: Hub) {
  hub.link.refuse();
  await eventually(async () => (await hub.client().request('/healthz')).status === 503);
}

export async function restoreLink(hub: Hub) {
  await hub.link.restore();
  await eventually(async () => (await hub.client().request('/healthz')).status === 200);
}

/** Whatever is answered after this came from the disk. */
export async function restartOffline(hub: Hub, flags = {}) {
  await hub.stop();
  hub.link.refuse();
  await hub.start(flags);
}

export const accountOf = (namespace: string, name = 'default') => `system:serviceaccount:${namespace}:${name}`;

export const namesOf = (items: any[]) => items.map((item) => item.metadata.name);

export const streaming = 'sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true';
