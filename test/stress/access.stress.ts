// Who may read what: every kind of caller, by port, online and offline, shared or not, against the server's own verdict.
import assert from 'node:assert/strict';
import { accountOf, cutLink, restartOffline } from '../api/cache/outage.ts';
import { table } from '../bench/measure.ts';
import { createAuthority, issue, type KeyPair } from '../support/authority.ts';
import { type Client, type ClientOptions, eventually, freePort, run, secret, unique } from '../support/index.ts';
import { askAsNode } from '../support/site.ts';
import { assertSound, report, size } from './scenario.ts';
import { openScene } from './scene.ts';

const leading = { 'serve-followers': true, 'node-ip': '127.0.0.1', 'multiplexer-port': await freePort() };
const scene = await openScene('access', { objects: 1, flags: { 'cache-agents': '*', ...leading } });
const { hub, namespace } = scene;
const { cluster } = hub;
const elsewhere = await cluster.namespace();
await cluster.admin.create(secret({ namespace, name: 'object-0' }));
const resources = ['services', 'configmaps', ...size(['secrets'], [])];
const reads = resources.flatMap((resource) =>
  ['/object-0', '?resourceVersion=0', '?watch=true&resourceVersion=0'].map((rest) => scene.path(resource) + rest),
);

async function account(name: string, rule: object = {}, where = namespace) {
  const revoke = await cluster.grant(accountOf(namespace, name), [{ resources, ...rule }], where);
  return { token: await cluster.token(namespace, name), revoke };
}

const [reader, revoked, deleted, lister, named, neighbour, impersonator] = await Promise.all([
  ...['reader', 'revoked', 'deleted'].map((name) => account(name)),
  account('lister', { verbs: ['list'] }),
  account('named', { resourceNames: ['object-0'] }),
  account('neighbour', {}, elsewhere),
  account('impersonator'),
]);
await cluster.grant(accountOf(namespace, 'impersonator'), [{ resources: ['users'], verbs: ['impersonate'] }]);
const asNobody = { 'impersonate-user': 'nobody' };
const node = await cluster.nodeCertificate(hub.nodeName);

/** `covered` callers must get offline all that they got online. */
const callers: Record<string, Partial<ClientOptions> & { covered?: boolean }> = {
  'no token': { covered: true },
  'no token, impersonating': { headers: { 'impersonate-user': accountOf(namespace, 'reader') } },
  'an empty Authorization': { headers: { authorization: '' } },
  'a malformed Authorization': { headers: { authorization: reader.token } },
  'a made-up token': { token: `${reader.token.slice(0, -8)}AAAAAAAA` },
  'a token for another audience': { token: await cluster.token(namespace, 'reader', { audiences: ['other'] }) },
  'a reader': { token: reader.token, covered: true },
  'a reader that may only list': { token: lister.token },
  'a reader of one name': { token: named.token },
  'a reader of another namespace': { token: neighbour.token },
  'a reader whose role is gone': { token: revoked.token },
  'a reader whose account is gone': { token: deleted.token },
  'a reader impersonating without leave': { token: reader.token, headers: asNobody },
  'a reader impersonating with leave': { token: impersonator.token, headers: asNobody },
};

async function statusOf(client: Client, path: string) {
  if (!path.includes('watch=')) return (await client.request(path)).status;
  const response = await client.open(path);
  response.destroy();
  return response.statusCode!;
}

async function statuses(ask: (path: string) => Promise<number>) {
  const all: number[] = [];
  for (const path of reads) all.push(await ask(path));
  return all;
}

/** bash is not a trusted executable. */
async function askFromShell(path: string) {
  const head = 'GET %s HTTP/1.1\\r\\nHost: 127.0.0.1\\r\\nUser-Agent: kubelet\\r\\n\\r\\n';
  const script = `exec 3<>/dev/tcp/127.0.0.1/$1; printf '${head}' "$2" >&3; read -r _ status _ <&3; echo $status`;
  return Number(await run(['bash', '-c', script, 'bash', String(hub.flags['proxy-port']), path]));
}

const through = (client: Client) => (path: string) => statusOf(client, path);
const cases = Object.entries(callers).flatMap(([caller, { covered, ...options }]) => {
  const isNode = !options.token && options.headers?.authorization === undefined;
  const agent = 'kubelet';
  return [
    { caller, port: 'plain', covered, ask: through(hub.client(options)), direct: { ...options, ...(isNode && node) } },
    { caller, port: 'HTTPS', covered, ask: through(hub.podClient({ agent, ...options })), direct: options },
  ];
});
cases.push({ caller: 'no token, another program', port: 'plain', covered: false, ask: askFromShell, direct: {} });

// Whatever can be in the cache is there, also for those who then lose their rights.
for (const { token } of [revoked, deleted, impersonator]) await statuses(through(hub.client({ token })));
await revoked.revoke();
await cluster.admin.delete(`${scene.path('serviceaccounts')}/deleted`);
await eventually(async () => (await cluster.client(deleted).request(reads[0])).status === 401);
await eventually(async () => (await statusOf(hub.client(revoked), reads[1])) === 403);
await eventually(async () => (await statusOf(hub.client(revoked), reads[2])) === 403);

const verdicts: number[][] = [];
for (const { caller, port, ask, direct } of cases) {
  verdicts.push(await statuses(through(cluster.client(direct))));
  // The hub may go by the server's last yes for a few seconds.
  await eventually(async () => assert.deepEqual(await statuses(ask), verdicts.at(-1), `${caller}, ${port}, online`));
}
assert((await hub.metric('outpost_shared_readers')) > 0, 'nothing is shared');

// Other nodes ask the hub as their leader, for whole resources. Every node may read Services, and few EndpointSlices.
const [sliceReader, almighty, formerReader] = ['reader', 'almighty', 'revoked'].map((name) => unique(name));
const sliceRule = { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] };
const [revokeNode] = await Promise.all([
  ...[formerReader, sliceReader, hub.nodeName].map((name) => cluster.grant(`system:node:${name}`, [sliceRule])),
  cluster.grant(`system:node:${almighty}`, [sliceRule, { resources: ['configmaps', 'secrets'] }]),
]);
const listingNode = unique('lister');
await cluster.grant(`system:node:${listingNode}`, [{ ...sliceRule, verbs: ['list'] }]);
const collections = {
  services: '/api/v1/services',
  endpointslices: '/apis/discovery.k8s.io/v1/endpointslices',
  configmaps: '/api/v1/configmaps',
  secrets: '/api/v1/secrets',
};
const bothShared = ['services', 'endpointslices'];
const expired = { notAfter: new Date(Date.now() - 3_600_000) };
const foreign = issue(await createAuthority('another cluster'), `system:node:${sliceReader}`, {
  groups: ['system:nodes'],
});
const otherNodes = [
  { caller: 'another node', pair: cluster.nodeCertificate(unique('node')), gets: ['services'] },
  { caller: 'one that may read EndpointSlices', pair: cluster.nodeCertificate(sliceReader), gets: bothShared },
  { caller: 'one that may read all four', pair: cluster.nodeCertificate(almighty), gets: bothShared },
  { caller: 'one that may only list EndpointSlices', pair: cluster.nodeCertificate(listingNode), gets: ['services'] },
  { caller: 'one whose role is gone', pair: cluster.nodeCertificate(formerReader), gets: ['services'] },
  { caller: 'one whose certificate has expired', pair: cluster.nodeCertificate(sliceReader, expired), gets: [] },
  { caller: "another cluster's node", pair: foreign, gets: [] },
  { caller: 'an administrator', pair: cluster.certificate('admin', { groups: ['system:masters'] }), gets: [] },
];

/** How far the hub's view has come. Any version will do for what it does not hold. */
async function versionOf(path: string) {
  const answer = await hub.client().request(`${path}?resourceVersion=0&fieldSelector=metadata.name%3D-`);
  return answer.json().metadata.resourceVersion ?? '1';
}

/** The resources that the hub serves to the holder of a certificate. Offline, a follower can only resume a watch. */
async function followable(pair: KeyPair, verb: 'list' | 'watch') {
  const served = [];
  for (const [resource, path] of Object.entries(collections)) {
    const query = verb === 'watch' ? `?watch=true&resourceVersion=${await versionOf(path)}` : '';
    if ((await askAsNode(hub, pair, path + query)) === 200) served.push(resource);
  }
  return served;
}

// The hub's own readers keep both views open.
for (const path of [collections.services, collections.endpointslices]) {
  await hub.client().request(`${path}?resourceVersion=0`);
  const watch = await hub.client().open(`${path}?watch=true&resourceVersion=${await versionOf(path)}`);
  watch.on('error', () => {}).resume();
}
const formerPair = await cluster.nodeCertificate(formerReader);
await eventually(async () => assert.deepEqual(await followable(formerPair, 'list'), bothShared));
await revokeNode();
for (const { caller, pair, gets } of otherNodes) {
  for (const verb of ['list', 'watch'] as const)
    await eventually(async () => assert.deepEqual(await followable(await pair, verb), gets, `${caller}, online`));
}

const offline: number[][] = [];
const followedOffline: string[][] = [];
const outages = [cutLink, ...size([restartOffline], [])];
for (const goOffline of outages) {
  await goOffline(hub);
  for (const [index, { caller, pair, gets }] of otherNodes.entries()) {
    const served = await followable(await pair, 'watch');
    // A leader's verdicts are not on disk.
    assert.deepEqual(served, goOffline === cutLink ? gets : [], `${caller}, offline`);
    followedOffline[index] ??= served;
  }
  for (const [index, { caller, port, ask, covered }] of cases.entries()) {
    offline[index] = await statuses(ask);
    for (const [at, status] of offline[index].entries()) {
      const verdict = verdicts[index][at];
      const fine = status === verdict || (status === 503 && !(covered && verdict === 200));
      assert(fine, `${caller}, ${port}: ${reads[at]} is ${status} offline, and ${verdict} on the server`);
    }
  }
}

const allowed = (all: number[]) =>
  resources.map((_, at) => ['get', 'list', 'watch'].filter((_, verb) => all[3 * at + verb] === 200).join() || '-');
table([
  ['caller', 'port', ...['server and hub online', 'hub offline'].flatMap((when) => [`${when}: shared`, 'not shared'])],
  ...cases.map(({ caller, port }, index) => [
    ...[caller, port],
    ...[verdicts, offline].flatMap((all) => allowed(all[index]).slice(0, 2)),
  ]),
]);
table([
  ["caller on the site's port", 'leader online', 'leader offline'],
  ...otherNodes.map(({ caller, gets }, index) => [caller, gets.join() || '-', followedOffline[index].join() || '-']),
]);
report('answers that agree with the server', (1 + outages.length) * cases.length * reads.length);
assertSound(hub);
