// Odd paths, queries and headers go to the hub and to the server, which must agree on what was asked and who asked.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import { connect as connectTls } from 'node:tls';
import { isDeepStrictEqual } from 'node:util';
import { accountOf, cutLink, restoreLink } from '../api/cache/outage.ts';
import { peakRssMb } from '../bench/measure.ts';
import { type ClientOptions, configMap, service, times } from '../support/index.ts';
import { assertSound, atMost, dice, Outcomes, repeat, report, size } from './scenario.ts';
import { openScene } from './scene.ts';

const random = dice('odd input');
const scene = await openScene('odd-input', { objects: 4, flags: { 'enable-resource-filter': false } });
const { hub, namespace, token } = scene;
const { cluster } = hub;
const forbidden = await cluster.namespace();
const metadata = { namespace: forbidden, name: 'object-0' };
await cluster.admin.createAll([configMap(metadata), service(metadata, { clusterIP: 'None' })]);
const strangers = `Bearer ${await cluster.token(forbidden)}`;

const sometimes = <T>(oneIn: number, choices: T[]) => (random.below(oneIn) === 0 ? [random.pick(choices)] : []);

function oddSegment(segment: string) {
  const escaped = `%${segment.charCodeAt(0).toString(16)}${segment.slice(1)}`;
  const detours = ['/../', '%2F..%2F', '/%2e%2e/', '\\..\\', '%252F..%252F'].map((up) => segment + up + forbidden);
  const suffixes = ['/', '/.', '%2F', '%00', '%20', ';a=b', '%3F', '%23', '#', '%', '%ff', '.', '/status'];
  return (
    sometimes(10, [escaped, segment.toUpperCase(), ...detours, ...suffixes.map((end) => segment + end)])[0] ?? segment
  );
}

const parameters = [
  ...[
    'tier%3Dfront',
    'tier!%3Dfront',
    'tier+in+(front,)',
    'tier%3Dfront,',
    '!tier',
    '%20',
    'tier>1',
    'a%3Db%3Dc',
    '(',
    'tier==back;x',
  ].map((it) => `labelSelector=${it}`),
  ...[
    'metadata.name%3Dobject-1',
    'metadata.name!%3Dobject-1,',
    `metadata.namespace%3D${forbidden}`,
    'metadata.name%3D',
    'metadata.name%3D..',
    'metadata.name%3Da%2Fb',
    'metadata.name%3Da%5C',
    'x%3Dy',
    ',',
  ].map((it) => `fieldSelector=${it}`),
  ...[
    'resourceVersion=0',
    'resourceVersion=00',
    'resourceVersion=x',
    'resourceVersionMatch=Exact',
    'watch=0',
    'watch=FALSE',
  ],
  ...[
    'limit=-1',
    'limit=1e1',
    'continue=x',
    'labelselector=tier',
    '%6cabelSelector=tier%3Dback',
    'labelSelector',
    `namespace=${forbidden}`,
    'timeout=x',
    '',
    '=',
  ],
];
const oddHeaders = [
  ['Authorization', strangers],
  ['Authorization', ''],
  ['Impersonate-User', accountOf(forbidden)],
  ['impersonate-user', ''],
  ['Impersonate-Group', 'system:masters'],
  ['Impersonate-Extra-a', 'b'],
  ['Impersonate_User', 'admin'],
  ['X-Remote-User', 'admin'],
  ['X-HTTP-Method-Override', 'DELETE'],
  ['Accept', 'application/yaml'],
  ['User-Agent', 'kube-proxy'],
  ['Connection', 'authorization, impersonate-user'],
];

function oddRequest() {
  const place = ['api', 'v1', 'namespaces', sometimes(8, [forbidden])[0] ?? namespace];
  const segments = [...place, random.pick(['configmaps', 'services']), ...sometimes(3, ['object-0', 'absent'])];
  const query = [...sometimes(2, ['resourceVersion=0']), ...times(random.below(3), () => random.pick(parameters))];
  const usual = [
    ['Accept', 'application/json'],
    ['User-Agent', 'kubelet'],
    ...sometimes(1, [[], ...times(2, () => ['Authorization', `Bearer ${token}`])]),
  ];
  const headers = [['Host', '127.0.0.1'], ...sometimes(5, oddHeaders), ...usual, ...sometimes(5, oddHeaders)].flat();
  return { path: `/${segments.map(oddSegment).join('/')}?${query.join('&')}`, headers };
}

type OddRequest = ReturnType<typeof oddRequest>;

/** Says what an answer gives away: the objects, or the refusal, which names the user and what it asked for. */
function asker({ url, ...tls }: ClientOptions) {
  const agent = new (url.startsWith('https') ? https : http).Agent({ keepAlive: true, ...tls });
  return async (request: OddRequest) => {
    const [response] = await once(
      http.get(url, { ...request, agent, signal: AbortSignal.timeout(60_000) }),
      'response',
    );
    const body = await text(response);
    const { message, items, metadata } = body.startsWith('{') ? JSON.parse(body) : ({} as any);
    const uids = items?.map((item: any) => item.metadata.uid) ?? metadata?.uid;
    return { status: response.statusCode, type: response.headers['content-type'], message, uids };
  };
}

const [server, asNode] = [{}, await cluster.nodeCertificate(hub.nodeName)].map((it) =>
  asker(cluster.client(it).options),
);
const [plain, secure] = [hub.client(), hub.podClient()].map(({ options }) => asker(options));
const cases = times(size(10_000, 250), () => {
  const request = oddRequest();
  const ask = random.pick([plain, secure]);
  return { request, ask, direct: ask === plain && !request.headers.includes('Authorization') ? asNode : server };
});

const disagreements: object[] = [];
async function compare(when: string) {
  const outcomes = new Outcomes();
  await repeat(cases.length, 4, async (index) => {
    const { request, ask, direct } = cases[index];
    const [got, wanted] = await Promise.all([ask(request), direct(request)]);
    const own = /^outpost (refuses|cannot reach)/.test(got.message);
    outcomes.add(own ? `${got.status} from the hub` : got.status);
    if (own ? got.status === 503 && when === 'online' : !isDeepStrictEqual(got, wanted)) {
      disagreements.push({
        when,
        ...request,
        headers: request.headers.join(' ').replaceAll(token, 'READER').replaceAll(strangers, 'STRANGER'),
        got,
        wanted,
      });
    }
  });
  report(`${cases.length} odd requests ${when}`, `${outcomes}`);
}

await compare('online');
for (const client of [hub.client(), hub.client({ token })]) {
  for (const resource of ['configmaps', 'services']) await client.list(scene.path(resource));
}
await cutLink(hub);
await compare('offline');
for (const disagreement of disagreements.slice(0, 30)) console.log(JSON.stringify(disagreement));
assert.equal(disagreements.length, 0);
await restoreLink(hub);

/** A request, or the start of an HTTP/2 session, with some bytes changed. It carries no token, and is no write. */
async function babble() {
  const port = random.pick(['proxy-port', 'proxy-secure-port', 'serve-port']);
  const protocol = port === 'proxy-secure-port' ? random.pick(['h2', 'http/1.1']) : undefined;
  const h2 = 'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x06\x01\x05\0\0\0\x01\x82\x87\x84\x01\x01a';
  const h1 = 'GET /version?a=b HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n';
  const bytes = Buffer.from(protocol === 'h2' ? h2 : h1, 'latin1');
  for (let count = random.below(3); count >= 0; count--) bytes[random.below(bytes.length)] = random.below(256);
  const address = { host: '127.0.0.1', port: Number(hub.flags[port]) };
  const socket = protocol ? connectTls({ ...address, ca: hub.ca, ALPNProtocols: [protocol] }) : connect(address);
  socket.on('error', () => {}).setTimeout(1000, () => socket.destroy());
  await new Promise((resolve) => socket.end(bytes).resume().on('close', resolve));
}

const babbles = size(5000, 60);
await repeat(babbles, 16, babble);
report('damaged requests on the three ports', babbles);
await scene.change();
await scene.settle();
atMost('peak RSS', peakRssMb(hub.pid), 128, ' MB');
assertSound(hub);
