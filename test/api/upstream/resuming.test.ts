import { randomBytes } from 'node:crypto';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { readBody } from '../../../src/kube/body.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { readObject } from '../../../src/wire/raw-object.ts';
import { configMap, eventually, protobuf, type SeenEvent, secret, sharedCluster, times } from '../../support/index.ts';
import { closeLater, connectByRelay, startImpostor } from './connect.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const STREAMING = 'sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true';
const encodings = ['application/json', protobuf];

function describeEvent({ type, object, bytes }: SeenEvent) {
  const { name } = object?.metadata ?? readObject('protobuf', bytes.subarray(bytes.indexOf('k8s\0'))).meta;
  return `${type} ${name || ''}`.trim();
}

/** A namespace of ConfigMaps, which bypass the watch cache here, or of Secrets, which do not. */
async function scene(kind: 'configmaps' | 'secrets' = 'configmaps') {
  const namespace = await cluster.namespace();
  const path = `/api/v1/namespaces/${namespace}/${kind}`;
  const make = kind === 'secrets' ? secret : configMap;
  return {
    ...(await connectByRelay()),
    namespace,
    path,
    now: async () => (await admin.get(path)).metadata.resourceVersion,
    create: (name: string, size = 1) =>
      admin.create(make({ namespace, name }, { key: randomBytes(size).toString('hex') })),
    change: (name: string) =>
      admin.patch(`${path}/${name}`, { metadata: { labels: { n: `n${randomBytes(4).toString('hex')}` } } }),
    remove: (name: string) => admin.delete(`${path}/${name}`),
  };
}

const until = async (watch: { next(wanted: any): Promise<unknown>; events: SeenEvent[] }, last: string) => {
  await watch.next((event: SeenEvent) => describeEvent(event) === last);
  return watch.events.map(describeEvent);
};

test.concurrent.each(
  encodings.flatMap((accept) => (['refuse', 'reset', 'blackHole'] as const).map((how) => [how, accept] as const)),
)('a watch outlives %s in the middle of an event, and misses and repeats nothing (%s)', async (how, accept) => {
  const { watch, path, now, create, change, remove, relay, ask, link } = await scene('secrets');
  const opened = await watch(`${path}?resourceVersion=${await now()}`, { headers: { accept } });
  await create('a');
  await opened.next();
  relay.cutAfter(30_000, how);
  await create('b', 50_000);
  await eventually(() => relay.bytes.down > 30_000);
  await expect(ask('/version')).rejects.toThrow(UnreachableError);
  await eventually(() => !link.online);
  await change('a');
  await change('a');
  await remove('b');
  await relay.restore();
  await create('c');
  expect(await until(opened, 'ADDED c')).toEqual([
    'ADDED a',
    'ADDED b',
    'MODIFIED a',
    'MODIFIED a',
    'DELETED b',
    'ADDED c',
  ]);
});

test.concurrent.each([
  ['configmaps', '', encodings[0]],
  ['secrets', '', encodings[1]],
  ['secrets', '?resourceVersion=0', encodings[0]],
] as const)(
  'a watch of %s%s from no version goes on with each event that followed (%s)',
  async (kind, query, accept) => {
    const { watch, path, create, change, remove, relay } = await scene(kind);
    for (const name of ['b', 'a']) await create(name);
    const opened = await watch(path + query, { headers: { accept } });
    await eventually(() => opened.events.length === 2);
    relay.refuse();
    await change('b');
    await change('b');
    await remove('a');
    await create('c');
    await relay.restore();
    expect((await until(opened, 'ADDED c')).slice(2)).toEqual(['MODIFIED b', 'MODIFIED b', 'DELETED a', 'ADDED c']);
  },
);

test.concurrent.each(encodings.flatMap((accept) => ['', STREAMING].map((query) => [query, accept])))(
  'a watch ?%s that is cut during its initial events ends in the right state (%s)',
  async (query, accept) => {
    const { watch, path, create, change, remove, relay, link } = await scene();
    for (const name of ['a', 'b', 'c', 'd']) await create(name);
    for (const name of ['e', 'f']) await create(name, 100_000);
    relay.cutAfter(100_000, 'refuse');
    const opened = await watch(`${path}?${query}`, { headers: { accept } });
    await eventually(() => !link.online);
    expect(opened.events.map(describeEvent)).toEqual(['ADDED a', 'ADDED b', 'ADDED c', 'ADDED d']);
    await change('b');
    await remove('c');
    await remove('d');
    await create('d');
    await relay.restore();
    await until(opened, 'ADDED f');
    await create('last');
    const rest = (await until(opened, 'ADDED last')).slice(4);
    const changes = ['ADDED d', 'ADDED e', 'ADDED f', 'DELETED c', 'DELETED d', 'MODIFIED b'];
    expect(rest.slice(0, 6).sort()).toEqual(changes);
    expect(rest.indexOf('DELETED d')).toBeLessThan(rest.indexOf('ADDED d'));
    expect(rest.slice(6)).toEqual(query ? ['BOOKMARK', 'ADDED last'] : ['ADDED last']);
  },
);

test.concurrent('a streaming list that is cut after its initial events does not repeat them', async () => {
  const { watch, path, create, relay } = await scene();
  await create('a');
  const opened = await watch(`${path}?${STREAMING}`);
  await until(opened, 'BOOKMARK');
  relay.dropConnections();
  await create('b');
  expect(await until(opened, 'ADDED b')).toEqual(['ADDED a', 'BOOKMARK', 'ADDED b']);
});

test.concurrent("a server's refusal of a streaming list reaches the client", async () => {
  const { watch, path } = await scene('secrets');
  const opened = await watch(`${path}?${STREAMING}`);
  expect(await opened.ended).toBeUndefined();
  expect(opened.events.map(({ type }) => type)).toEqual(['ERROR']);
});

test.concurrent("kubectl's table watch resumes too", async () => {
  const { watch, path, now, create, relay } = await scene();
  const opened = await watch(`${path}?resourceVersion=${await now()}`, {
    headers: { accept: 'application/json;as=Table;v=v1;g=meta.k8s.io' },
  });
  await create('a');
  await opened.next();
  relay.dropConnections();
  await create('b');
  await opened.next();
  expect(opened.events.map(({ object }) => object.rows[0].cells[0])).toEqual(['a', 'b']);
});

test.concurrent('timeoutSeconds covers the whole watch, online or not', async () => {
  const { watch, path, now, relay } = await scene();
  const opened = await watch(`${path}?resourceVersion=${await now()}&timeoutSeconds=3`);
  relay.refuse();
  expect(await opened.ended).toBeUndefined();

  const server = await startImpostor((request, response) =>
    request.url.includes('watch')
      ? response.writeHead(200, { 'content-type': 'application/json' }).write(' ')
      : response.writeHead(403).end(),
  );
  const hub = await connectByRelay({ target: server.url });
  await hub.watch('/api/v1/pods?resourceVersion=5&timeoutSeconds=600');
  hub.relay.blackHole();
  await hub.ask('/version').catch(() => hub.relay.restore());
  const timeouts = () => server.requests.flatMap(({ url }) => /timeoutSeconds=(\d+)/.exec(url)?.[1] ?? []).map(Number);
  await eventually(() => timeouts().length === 2);
  expect(timeouts()[1]).toBeLessThan(598);
});

test.concurrent('bookmarks keep the position fresh, and reach only a client that asked', async () => {
  const server = await startImpostor((request, response) => {
    if (!request.url.includes('watch')) return response.writeHead(403).end();
    const mark = { type: 'BOOKMARK', object: { kind: 'Pod', apiVersion: 'v1', metadata: { resourceVersion: '77' } } };
    response.writeHead(200, { 'content-type': 'application/json' });
    if (request.url.includes('resourceVersion=77')) response.write(`${JSON.stringify({ ...mark, type: 'ADDED' })}\n`);
    else response.end(request.url.includes('allowWatchBookmarks=true') ? `${JSON.stringify(mark)}\n` : '');
  });
  const { watch } = await connectByRelay({ target: server.url });
  expect(await until(await watch('/api/v1/pods?resourceVersion=5'), 'ADDED')).toEqual(['ADDED']);
  const asked = await watch('/api/v1/pods?resourceVersion=5&allowWatchBookmarks=true');
  expect(await until(asked, 'ADDED')).toEqual(['BOOKMARK', 'ADDED']);
});

test.concurrent('a watch opened offline fails, unless it is to wait for the link', async () => {
  const { watch, open, path, now, create, relay } = await scene();
  const from = `${path}?resourceVersion=${await now()}`;
  relay.refuse();
  await expect(watch(from)).rejects.toThrow(UnreachableError);
  const waiting = watch(from, { waitForLink: true });
  const brief = await open(`${from}&watch=1&timeoutSeconds=1`, { waitForLink: true, headers: { accept: protobuf } });
  expect(brief).toMatchObject({ status: 200, headers: { 'content-type': `${protobuf};stream=watch` } });
  expect(await readBody(brief.body, 1)).toHaveLength(0);
  await expect(watch(from, { waitForLink: true, signal: AbortSignal.timeout(10) })).rejects.toMatchObject({
    name: 'TimeoutError',
  });
  await create('a');
  await relay.restore();
  expect(await until(await waiting, 'ADDED a')).toEqual(['ADDED a']);
});

test.concurrent('a watch whose permission went during the outage ends', async () => {
  const { watch, path, namespace, now, create, relay } = await scene();
  const revoke = await cluster.grant(
    `system:serviceaccount:${namespace}:default`,
    [{ resources: ['configmaps'] }],
    namespace,
  );
  const caller = { kind: 'token', authorization: `Bearer ${await cluster.token(namespace)}` } as const;
  const opened = await watch(`${path}?resourceVersion=${await now()}`, { caller });
  relay.refuse();
  await revoke();
  await create('a');
  await relay.restore();
  expect(await opened.ended).toBeUndefined();
  expect(opened.events).toEqual([]);
});

test.concurrent('many watches of a resource come back on few connections, sharing the check of its version', async () => {
  const { watch, path, now, create, relay, link, report } = await scene('secrets');
  const version = await now();
  const watches = await Promise.all(times(150, () => watch(`${path}?resourceVersion=${version}`)));
  relay.refuse();
  await eventually(() => !link.online);
  const before = report().received[0].bytes;
  await relay.restore();
  await create('a');
  await Promise.all(watches.map((opened) => opened.next()));
  const events = watches.length * watches[0].events[0].bytes.length;
  expect(report().received[0].bytes - before - events).toBeLessThan(watches.length * 20);
  await eventually(() => relay.openConnections <= 3);
});

test.concurrent('under churn, with the link cut at seeded points, every watch sees what a direct one sees', async () => {
  const { watch, path, now, create, change, remove, relay } = await scene('secrets');
  const from = `${path}?resourceVersion=${await now()}`;
  const direct = closeLater(await admin.watch(from));
  const watches = await Promise.all(encodings.map((accept) => watch(from, { headers: { accept } })));
  const cuts = fc.tuple(fc.integer({ min: 1, max: 6000 }), fc.constantFrom('reset', 'refuse', 'dropConnections'));
  for (const [round, [bytes, how]] of (await fc.sample(cuts, { seed: 7, numRuns: 15 })).entries()) {
    relay.cutAfter(bytes, how);
    await create(`s${round}`, 1500);
    await change(`s${round}`);
    if (round % 2) await remove(`s${round}`);
    await relay.restore();
    if (round % 3 === 0) await Promise.all(watches.map((opened) => until(opened, `MODIFIED s${round}`)));
  }
  await create('last');
  const expected = await until(direct, 'ADDED last');
  for (const opened of watches) expect(await until(opened, 'ADDED last')).toEqual(expected);
  expect(watches[0].events.map(({ bytes }) => bytes)).toEqual(direct.events.map(({ bytes }) => bytes));
});

test.concurrent('a watch from no version that has had no events resumes without the right to list', async () => {
  const { watch, path, namespace, create, relay } = await scene('secrets');
  const rules = [{ resources: ['secrets'], verbs: ['watch'] }];
  await cluster.grant(`system:serviceaccount:${namespace}:default`, rules, namespace);
  const caller = { kind: 'token', authorization: `Bearer ${await cluster.token(namespace)}` } as const;
  const opened = await watch(path, { caller });
  relay.dropConnections();
  await create('a');
  expect(await until(opened, 'ADDED a')).toEqual(['ADDED a']);
});
