import { once } from 'node:events';
import { connect } from 'node:http2';
import type { ApiResponse } from '../../src/kube/handler.ts';
import { frameList, frameWatch } from '../../src/wire/framing.ts';
import type { RawObject } from '../../src/wire/raw-object.ts';
import { protobuf } from '../support/index.ts';

export interface Reading {
  url: string;
  ca: string;
  token: string;
  agent: string;
  /** Collections, whose objects all have different names. */
  paths: string[];
}

/** Lists and watches as client-go does: one HTTP/2 connection, protobuf, gzip, and no new list after a broken watch. */
export function startReader({ url, ca, token, agent, paths }: Reading) {
  const versions = new Map<string, string>();
  const session = connect(url, { ca }).on('error', () => {});
  const headers = {
    authorization: `Bearer ${token}`,
    accept: protobuf,
    'accept-encoding': 'gzip',
    'user-agent': agent,
  };
  const get = async (path: string): Promise<ApiResponse> => {
    const body = session.request({ ':path': path, ...headers });
    const [{ ':status': status, ...rest }] = await once(body, 'response');
    return { status, headers: rest, body };
  };
  const keep = ({ meta }: RawObject) => versions.set(meta.name, meta.resourceVersion);
  const read = async (path: string) => {
    const list = frameList(await get(`${path}?limit=500&resourceVersion=0`))!;
    const { resourceVersion } = await list.body.read((batch) => batch.forEach(keep));
    const query = `watch=true&allowWatchBookmarks=true&timeoutSeconds=1800&resourceVersion=${resourceVersion}`;
    const watch = frameWatch(await get(`${path}?${query}`))!;
    for await (const batch of watch.body.events) for (const { object } of batch) keep(object);
  };
  for (const path of paths) read(path).catch((error) => session.destroyed || console.error(error));
  const has = ({ metadata }: any) => versions.get(metadata.name) === metadata.resourceVersion;
  return { has, stop: () => session.destroy() };
}
