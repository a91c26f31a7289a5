import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { type AddressInfo, connect as connectTcp, createServer as createTcpServer, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { connect as connectTls } from 'node:tls';
import { expect, test } from '@jest/globals';
import { UnreachableError } from '../../../src/kube/status.ts';
import {
  configMap,
  createAuthority,
  eventually,
  protobuf,
  sharedCluster,
  startRelay,
  times,
} from '../../support/index.ts';
import { closeLater, connect, connectByRelay, startImpostor } from './connect.ts';
import { createIntermediate } from './intermediate.ts';

const cluster = sharedCluster();
const port = Number(new URL(cluster.url).port);
const write = { method: 'POST', json: {} };
const loopback = [{ address: '127.0.0.1', family: 4 }];
const messages = ({ log }: { log: { lines: any[] } }) => log.lines.map(({ message }) => message);

async function listening<T extends ReturnType<typeof createTcpServer>>(server: T, host = '127.0.0.1') {
  await once(server.listen(0, host), 'listening');
  closeLater({ close: () => void server.close() });
  return (server.address() as AddressInfo).port;
}

function join(client: Socket, to: number) {
  const server = connectTcp(to, '127.0.0.1').on('error', () => client.destroy());
  client
    .on('error', () => server.destroy())
    .pipe(server)
    .pipe(client);
}

async function expectOutage(hub: ReturnType<typeof connect>, reason: RegExp, mend: () => unknown) {
  const changes: boolean[] = [];
  hub.link.onChange((online) => changes.push(online));
  await expect(hub.ask('/version')).rejects.toThrow(UnreachableError);
  await eventually(() => !hub.link.online);
  expect(hub.log.lines[0].reason).toMatch(reason);
  await expect(hub.ask('/version', write)).rejects.toMatchObject({ sent: false, status: { code: 503 } });
  await mend();
  await eventually(() => hub.link.online);
  expect((await hub.ask('/version')).status).toBe(200);
  expect(changes).toEqual([false, true]);
  expect(messages(hub)).toEqual(['the link is down', 'the link is up']);
}

test.concurrent.each([
  ['refuse', /ECONNREFUSED/],
  ['reset', /ECONNRESET|EPIPE|disconnected/],
  ['blackHole', /no answer/],
] as const)('%s is an outage, which ends by itself', async (how, reason) => {
  const hub = await connectByRelay();
  await hub.ask('/version');
  hub.relay[how]();
  await expectOutage(hub, reason, () => hub.relay.restore());
});

test.concurrent('a name that does not resolve is an outage', async () => {
  let resolves = false;
  const resolve = async () => (resolves ? loopback : Promise.reject(new Error('getaddrinfo ENOTFOUND')));
  await expectOutage(connect([`https://kubernetes:${port}`], { resolve }), /ENOTFOUND/, () => (resolves = true));
});

test.concurrent('a resolver that hangs is an outage, and is asked once', async () => {
  const answers: ((addresses: typeof loopback) => void)[] = [];
  const resolve = () => new Promise<typeof loopback>((answer) => (answers.push(answer) > 1 ? answer(loopback) : 0));
  await expectOutage(connect([`https://kubernetes:${port}`], { resolve }), /no answer/, () => {
    expect(answers).toHaveLength(1);
    answers[0](loopback);
  });
});

test.concurrent('a captive portal is an outage, and is told nothing', async () => {
  const portal = await startImpostor((_, response) => response.end('Welcome'), {
    authority: await createAuthority('hotel'),
  });
  const hub = await connectByRelay({ target: portal.url });
  await expectOutage(hub, /certificate/, () => (hub.relay.target = cluster.url));
  expect(portal.requests).toEqual([]);
});

test.concurrent("the cluster's certificate under another name is refused, unless tls-server-name gives its own", async () => {
  const resolve = async () => loopback;
  await expect(connect([`https://other.invalid:${port}`], { resolve }).ask('/version')).rejects.toThrow('altnames');
  const named = connect([`https://other.invalid:${port}`], { resolve, tls: { serverName: 'kubernetes' } });
  expect((await named.ask('/version')).status).toBe(200);
});

test.concurrent.each([502, 503, 504])("a load balancer's %i is an outage", async (status) => {
  const balancer = await startImpostor((_, response) => response.writeHead(status).end('no backend'), {
    servesProbes: true,
  });
  const hub = await connectByRelay({ target: balancer.url });
  await expectOutage(hub, /gateway/, () => {
    hub.relay.target = cluster.url;
    hub.relay.dropConnections();
  });
});

test.concurrent('refusals by the server itself are passed on, and are no outage', async () => {
  const busy = await startImpostor((_, response) => response.writeHead(429, { 'retry-after': '1' }).end());
  const turnedAway = connect([busy.url]);
  expect(await turnedAway.ask('/version')).toMatchObject({ status: 429, headers: { 'retry-after': '1' } });
  const hub = connect([cluster.url]);
  expect((await hub.ask('/api/v1/nodes/absent')).status).toBe(404);
  expect((await hub.ask('/api/v1/nodes', { caller: { kind: 'anonymous' } })).status).toBe(403);
  expect((await hub.ask('/api/v1/nodes', { caller: { kind: 'token', authorization: 'Bearer no' } })).status).toBe(401);
  expect([...messages(hub), ...messages(turnedAway)]).toEqual([]);
  expect(busy.requests.filter(({ url }) => url === '/version')).toHaveLength(1);
});

test.concurrent('a black hole is noticed though the only client has given up', async () => {
  const hub = await connectByRelay();
  hub.relay.blackHole();
  await expect(hub.ask('/version', { signal: AbortSignal.timeout(50) })).rejects.toMatchObject({
    name: 'TimeoutError',
  });
  await eventually(() => !hub.link.online);
});

test.concurrent('a hub that starts with a silent link finds out before anybody asks', async () => {
  const hub = connect([`https://kubernetes:${port}`], { resolve: () => new Promise(() => {}) });
  hub.start();
  await eventually(() => expect(hub.log.lines).toMatchObject([{ reason: 'no answer for 1.5s' }]));
});

test.concurrent('a slow link with a big list in flight is not taken for a dead one', async () => {
  const namespace = await cluster.namespace();
  await cluster.admin.create(configMap({ namespace, name: 'big' }, { key: randomBytes(200_000).toString('base64') }));
  const hub = await connectByRelay();
  hub.relay.shape({ delay: 600, bitsPerSecond: 256_000 });
  hub.start();
  const list = hub.ask(`/api/v1/namespaces/${namespace}/configmaps`);
  await eventually(() => hub.relay.bytes.down > 20_000);
  expect(await hub.whoAmI()).toBe('admin');
  expect((await list).json().items).toHaveLength(1);
  expect(messages(hub)).toEqual([]);
});

test.concurrent('a slow answer from a live server is waited for', async () => {
  let answer = () => {};
  const server = await startImpostor((_, response) => (answer = () => response.end('at last')));
  const hub = connect([server.url]);
  const asking = hub.ask('/slow', write);
  await eventually(() => hub.probes() >= 3);
  answer();
  expect((await asking).text).toBe('at last');
  expect(messages(hub)).toEqual([]);
});

test.concurrent('connections that a NAT has forgotten are replaced, and that is no outage', async () => {
  const clients: Socket[] = [];
  const nat = await listening(createTcpServer((client) => clients.push(client) && join(client, port)));
  const namespace = await cluster.namespace();
  const maps = `/api/v1/namespaces/${namespace}/configmaps`;
  const hub = connect([`https://127.0.0.1:${nat}`]);
  const watch = await hub.watch(`${maps}?resourceVersion=${(await hub.ask(maps)).json().metadata.resourceVersion}`);
  for (const client of clients) client.unpipe().write = () => true;
  await cluster.admin.create(configMap({ namespace, name: 'unheard' }));
  expect((await hub.ask(maps)).json().items).toHaveLength(1);
  expect((await watch.next()).object.metadata.name).toBe('unheard');
  expect(messages(hub)).toEqual([]);
});

test.concurrent('a slow read on an old connection is sent once', async () => {
  let answer = () => {};
  const server = await startImpostor((request, response) => {
    if (request.url === '/slow') answer = () => response.end('at last');
    else response.end();
  });
  const hub = connect([server.url]);
  await hub.ask('/quick');
  const asking = hub.ask('/slow');
  // The fifth probe comes after ten seconds.
  await eventually(() => hub.probes() >= 5);
  answer();
  expect((await asking).text).toBe('at last');
  expect(server.requests.filter(({ url }) => url === '/slow')).toHaveLength(1);
});

test.concurrent('a read that its old connection never delivers tries a new one', async () => {
  const server = await startImpostor(async (request, response) => response.end(`${(await text(request)).length}`));
  const clients: Socket[] = [];
  const nat = createTcpServer((client) => clients.push(client) && join(client, Number(new URL(server.url).port)));
  const hub = connect([`https://127.0.0.1:${await listening(nat)}`]);
  await hub.ask('/first');
  // On loopback, only what overflows the receiver's buffers stays unacknowledged.
  clients[0].unpipe().pause();
  expect((await hub.ask('/second', { body: Buffer.alloc(16 << 20) })).json()).toBe(16 << 20);
  expect(messages(hub)).toEqual([]);
});

test.concurrent.each(['refused', 'a name that does not resolve', 'a resolver that hangs'])(
  'when only new connections fail (%s), the open ones carry watches, writes and reads',
  async (how) => {
    const namespace = await cluster.namespace();
    const maps = `/api/v1/namespaces/${namespace}/configmaps`;
    const relay = closeLater(await startRelay(cluster.url));
    let lookUp = async () => loopback;
    let mendResolver = () => {};
    const hub = connect([`https://kubernetes:${relay.port}`], { resolve: () => lookUp() });
    const create = async (name: string) => (await hub.ask(maps, { method: 'POST', json: configMap({ name }) })).status;
    const { resourceVersion } = (await cluster.admin.get(maps)).metadata;
    const watch = await hub.watch(`${maps}?resourceVersion=${resourceVersion}`);
    await create('before');

    if (how === 'refused') relay.refuseNew();
    else if (how.includes('hangs')) lookUp = () => new Promise((answer) => (mendResolver = () => answer(loopback)));
    else lookUp = () => Promise.reject(new Error('getaddrinfo EAI_AGAIN'));
    expect((await hub.ask(maps)).json().items).toHaveLength(1);
    expect(await create('during')).toBe(201);
    await watch.next(({ object }) => object.metadata.name === 'during');
    expect(relay.openConnections).toBe(2);
    expect(hub.report().servers).toMatchObject([{ up: true, problem: expect.stringContaining('only open') }]);
    if (!how.includes('hangs')) {
      await expect(hub.ask(maps, { caller: { kind: 'anonymous' } })).rejects.toMatchObject({ status: { code: 502 } });
    }

    lookUp = async () => loopback;
    mendResolver();
    await relay.restore();
    await eventually(() =>
      expect(messages(hub)).toEqual(['new connections fail; using those that are open', 'new connections work again']),
    );
  },
);

test.concurrent.each(['application/json', protobuf])(
  "while new connections fail, a pod's renewed token (in %s) takes the one that its last token had",
  async (accept) => {
    const namespace = await cluster.namespace();
    await cluster.grant(`system:serviceaccount:${namespace}:default`, [{ resources: ['configmaps'], verbs: ['*'] }]);
    const maps = `/api/v1/namespaces/${namespace}/configmaps`;
    const hub = await connectByRelay();
    const renew = async () => {
      const url = `/api/v1/namespaces/${namespace}/serviceaccounts/default/token`;
      const { text } = await hub.ask(url, { method: 'POST', json: { spec: {} }, headers: { accept } });
      return { caller: { kind: 'token', authorization: `Bearer ${/eyJ[\w.-]+/.exec(text)?.[0]}` } } as const;
    };
    const first = await renew();
    for (let i = 0; i < 2; i++) await hub.watch(maps, first);
    // The connection for untried tokens goes, as it does once it is idle.
    await hub.watch(maps, { caller: { kind: 'token', authorization: 'Bearer bad' } }).catch(() => {});
    hub.relay.refuseNew();
    const watch = await hub.watch(maps, await renew());
    await cluster.admin.create(configMap({ namespace, name: 'during' }));
    await watch.next(({ object }) => object.metadata.name === 'during');
  },
);

test.concurrent('one idle connection keeps the link up while new ones fail, until it goes silent too', async () => {
  const hub = await connectByRelay();
  await hub.ask('/version');
  hub.relay.refuseNew();
  expect(await hub.whoAmI()).toBe('admin');
  expect(hub.link.online).toBe(true);
  hub.relay.blackHole();
  await eventually(() => !hub.link.online);
});

test.concurrent('a read moves on from a server that fails it; a write does so only if it never left', async () => {
  const dying = await startImpostor((request) => (request.stream?.session ?? request.socket).destroy());
  const hub = connect([dying.url, cluster.url], { lbMode: 'priority' });
  expect((await hub.ask('/version')).status).toBe(200);
  await expect(hub.whoAmI()).rejects.toMatchObject({ status: { code: 502 }, sent: true });
  expect(dying.requests.filter(({ method }) => method === 'POST')).toHaveLength(1);

  const closed = await startRelay(cluster.url);
  closed.refuse();
  expect(await connect([closed.url, cluster.url], { lbMode: 'priority' }).whoAmI()).toBe('admin');
});

test.concurrent('priority keeps to the first server and goes back to it; round-robin takes turns', async () => {
  const servers = await Promise.all(['a', 'b'].map((name) => startImpostor((_, response) => response.end(name))));
  const first = closeLater(await startRelay(servers[0].url));
  const answers = async (hub: ReturnType<typeof connect>) => {
    let names = '';
    while (names.length < 4) names += (await hub.ask('/name')).text;
    return names;
  };
  expect(await answers(connect([first.url, servers[1].url]))).toBe('abab');
  expect(await answers(connect([first.url, servers[1].url], { lbMode: 'consistent-hashing' }))).toMatch(/aaaa|bbbb/);
  const hub = connect([first.url, servers[1].url], { lbMode: 'priority' });
  expect(await answers(hub)).toBe('aaaa');
  first.blackHole();
  expect(await answers(hub)).toBe('bbbb');
  expect(hub.report()).toMatchObject({ online: true, outages: 0, servers: [{ up: false }, { up: true }] });
  await first.restore();
  await eventually(async () => (await answers(hub)) === 'aaaa');
});

test.concurrent('the heartbeat flags count probes', async () => {
  let [status, probes] = [502, 0];
  const server = await startImpostor(
    (request, response) => {
      probes += Number(request.url === '/readyz');
      response.writeHead(status).end();
    },
    { servesProbes: true },
  );
  const hub = connect([server.url], { heartbeatFailedRetry: 3, heartbeatHealthyThreshold: 2 });
  const counts: number[] = [];
  hub.link.onChange(() => {
    counts.push(probes);
    status = 200;
  });
  await expect(hub.ask('/version')).rejects.toThrow(UnreachableError);
  await eventually(() => expect(counts).toEqual([3, 5]));
});

test.concurrent('HTTPS_PROXY carries reads and watches, with its password, unless NO_PROXY names the server', async () => {
  const asked: string[] = [];
  const proxy = createServer().on('connect', (request, client: Socket) => {
    asked.push(request.url!);
    if (request.headers['proxy-authorization'] !== `Basic ${btoa('me:p@ss')}`)
      return client.end('HTTP/1.1 407 No\r\n\r\n');
    client.write('HTTP/1.1 200 OK\r\n\r\n');
    join(client, port);
  });
  const address = `127.0.0.1:${await listening(proxy)}`;
  const through = (env: NodeJS.ProcessEnv) =>
    connect([`https://kubernetes:${port}`], { env, resolve: async () => loopback });

  await through({ HTTPS_PROXY: address, NO_PROXY: 'example.org, kubernetes' }).ask('/version');
  expect(asked).toEqual([]);
  const hub = through({ HTTPS_PROXY: `http://me:p%40ss@${address}` });
  expect(await hub.whoAmI()).toBe('admin');
  await (await hub.watch('/api/v1/namespaces?fieldSelector=metadata.name=default')).next();
  expect(new Set(asked)).toEqual(new Set([`kubernetes:${port}`]));
  await expect(through({ https_proxy: address }).ask('/version')).rejects.toThrow(`the proxy ${address} answered 407`);
});

test.concurrent('a server at an IPv6 address is reached, by its address or by a name that has both kinds', async () => {
  const six = await listening(
    createTcpServer((client) => join(client, port)),
    '::1',
  );
  const hub = connect([`https://[::1]:${six}`]);
  expect(await hub.whoAmI()).toBe('admin');
  await (await hub.watch('/api/v1/namespaces?fieldSelector=metadata.name=default')).next();
  const resolve = async () => [...loopback, { address: '::1', family: 6 }];
  expect(await Promise.all(times(2, () => connect([`https://kubernetes:${six}`], { resolve }).whoAmI()))).toEqual([
    'admin',
    'admin',
  ]);
});

test.concurrent('a raw connection reaches a server that is up, is counted, and is refused offline', async () => {
  const closed = await startRelay(cluster.url);
  closed.refuse();
  const relay = closeLater(await startRelay(cluster.url));
  const hub = connect([closed.url, relay.url], { lbMode: 'priority' });
  const { signal } = new AbortController();
  const socket = connectTls({ socket: await hub.dialRaw(signal), host: '127.0.0.1', ca: cluster.ca });
  socket.write('GET /version HTTP/1.0\r\n\r\n');
  expect(await text(socket)).toContain('gitVersion');
  expect(hub.report().uplink.received).toBeGreaterThan(1000);
  relay.refuse();
  await expect(hub.dialRaw(signal)).rejects.toThrow(UnreachableError);
  expect(hub.link.online).toBe(false);
});

test.concurrent('a CA that is an intermediate is trusted without its root, and its sibling is not', async () => {
  const root = await createAuthority('root');
  const [ours, sibling] = await Promise.all(['ours', 'sibling'].map((name) => createIntermediate(root, name)));
  const { url } = await startImpostor((_, response) => response.end('hello'), { authority: ours });
  expect((await connect([url], { tls: { ca: ours.cert } }).ask('/version')).text).toBe('hello');
  await expect(connect([url], { tls: { ca: sibling.cert } }).ask('/version')).rejects.toThrow('certificate');
});
