// Who may read what: every kind of caller, by port, online and offline, shared or not, against the server's own verdict.
import assert from 'node:assert/strict';
import { accountOf, cutLink, restartOffline } from '../api/cache/outage.ts';
import { table } from '../bench/measure.ts';
import { type Client, type ClientOptions, eventually, run, secret } from '../support/index.ts';
import { assertSound, report, size } from './scenario.ts';
import { openScene } from './scene.ts';

const scene = await openScene('access', { objects: 1, flags: { 'cache-agents': '*' } });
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

const offline: number[][] = [];
const outages = [cutLink, ...size([restartOffline], [])];
for (const goOffline of outages) {
  await goOffline(hub);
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
report('answers that agree with the server', (1 + outages.length) * cases.length * reads.length);
assertSound(hub);
