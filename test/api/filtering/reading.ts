import { expect } from '@jest/globals';
import { formatOf } from '../../../src/wire/encoding.ts';
import { fields } from '../../../src/wire/fields.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { type RawObject, readObject } from '../../../src/wire/raw-object.ts';
import { splitWatch } from '../../../src/wire/watch-splitter.ts';
import { type Client, collectionOf, type Hub, pathOf, protobuf, type Watch } from '../../support/index.ts';

export const encodings = [
  ['JSON', 'application/json'],
  ['protobuf', protobuf],
];

export const slicesIn = (namespace: string) => `/apis/discovery.k8s.io/v1/namespaces/${namespace}/endpointslices`;
export const POOL = 'apps.openyurt.io/nodepool';
export const TOPOLOGY = 'openyurt.io/topologyKeys';

const whole = fields<any>(['']);
const encodingOf = (headers: any) => formatOf(headers['content-type'])!.encoding;

/** What the shipped RBAC gives a node, as far as filters need it. */
export function grantReads({ cluster, nodeName }: Hub) {
  return cluster.grant(`system:node:${nodeName}`, [
    { resources: ['nodes', 'endpoints', 'configmaps', 'pods'] },
    { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] },
  ]);
}

/** Reads objects in the client's encoding, and gives them in their JSON shape. */
export class Reader {
  constructor(readonly client: Client) {}

  /** Undefined for a 404. */
  async get(target: string | object) {
    const { status, headers, body } = await this.client.request(pathOf(target));
    if (status === 404) return undefined;
    expect([status, headers['content-type']]).toEqual([200, this.client.options.accept ?? 'application/json']);
    return whole.read(readObject(encodingOf(headers), body));
  }

  async list(path: string) {
    const { status, headers, body } = await this.client.request(path);
    expect(status).toBe(200);
    const items: RawObject[] = [];
    const { resourceVersion } = await ListBody.split(encodingOf(headers), body).read((batch) => items.push(...batch));
    return { resourceVersion, items: items.map(whole.read), names: items.map(({ meta }) => meta.name) };
  }

  /** The object as a list has it, or undefined. */
  async listed(object: any) {
    const { items } = await this.list(`${collectionOf(object)}?fieldSelector=metadata.name%3D${object.metadata.name}`);
    return items[0];
  }

  async watch(path: string, from?: string) {
    const query = from ? `${path.includes('?') ? '&' : '?'}resourceVersion=${from}` : '';
    return new Events(await this.client.watch(path + query));
  }

  /** As an informer starts. */
  async listAndWatch(path: string) {
    const list = await this.list(path);
    return { ...list, events: await this.watch(path, list.resourceVersion) };
  }
}

export class Events {
  constructor(readonly watch: Watch) {}

  async next(): Promise<{ type: string; name: string; version: string; object: any }> {
    const { bytes } = await this.watch.next();
    const encoding = encodingOf(this.watch.headers);
    const length = Buffer.alloc(encoding === 'protobuf' ? 4 : 0);
    if (length.length > 0) length.writeUInt32BE(bytes.length);
    const [{ type, object }] = (await splitWatch(encoding, Buffer.concat([length, bytes])).next()).value!;
    return { type, name: object.meta.name, version: object.meta.resourceVersion, object: whole.read(object) };
  }

  /** A correction's two events, which have the same content. The second has the object's own version. */
  async correction() {
    const [first, second] = [await this.next(), await this.next()];
    expect(first.version).not.toBe(second.version);
    const metadata = { ...first.object.metadata, resourceVersion: second.version };
    expect(second).toEqual({ ...first, version: second.version, object: { ...first.object, metadata } });
    return second;
  }

  /** Passes over events until one is `wanted`. */
  async until(wanted: (event: Awaited<ReturnType<Events['next']>>) => unknown) {
    for (;;) {
      const event = await this.next();
      if (wanted(event)) return event;
    }
  }

  close() {
    this.watch.close();
  }
}

export const readerOf = (hub: Hub, agent: string, accept?: string) => new Reader(hub.client({ agent, accept }));
export const nodesOf = (slice: any) => (slice.endpoints ?? []).map(({ nodeName }: any) => nodeName);
export const envOf = (container: any) => container.env?.map(({ name, value }: any) => `${name}=${value ?? '?'}`) ?? [];
