import { once } from 'node:events';
import { connect as connectHttp2 } from 'node:http2';
import { connect, type Socket } from 'node:net';
import { type ConnectionOptions, connect as connectTls } from 'node:tls';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { PODS_PATH } from '../../../src/site/peers.ts';
import { PORT_LIMITS } from '../../../src/site/port.ts';
import { createAuthority, issue } from '../../support/authority.ts';
import { eventually, freePort, type Hub, sharedCluster, startHub, times, unique } from '../../support/index.ts';

const cluster = sharedCluster();
const friend = unique('friend');
let hub: Hub;
let port: number;

beforeAll(async () => {
  port = await freePort();
  // The friend's address is this hub's own, where the wrong node answers.
  hub = await startHub({
    flags: { 'node-ip': '127.0.0.1', 'multiplexer-port': port, 'site-peers': `${friend}/127.0.0.1:${port}` },
  });
  await hub.client().get('/version');
});
afterAll(() => hub?.close());

/** The status, or `closed`. */
function ask(options: ConnectionOptions, path = PODS_PATH) {
  const socket = connectTls({ host: '127.0.0.1', port, rejectUnauthorized: false, ALPNProtocols: ['h2'], ...options });
  const session = connectHttp2('https://127.0.0.1', { createConnection: () => socket }).on('error', () => {});
  return new Promise((resolve) => {
    const stream = session.request({ ':path': path }).on('error', () => {});
    stream.on('response', (head) => resolve(head[':status'])).on('close', () => resolve('closed'));
  }).finally(() => session.destroy());
}

const linesWith = (text: string) =>
  hub
    .logs()
    .split('\n')
    .filter((line) => line.includes('refused a caller') && line.includes(text));
const dial = () => connect(port, '127.0.0.1').on('error', () => {});
const closed = (socket: Socket) => new Promise((resolve) => socket.resume().once('close', resolve));

test('a peer is told about pods, and gets nothing else', async () => {
  const certificate = await cluster.nodeCertificate(friend);
  expect(await ask(certificate)).toBe(200);
  for (const path of ['/api/v1/services', '/api/v1/secrets', '/v1/status'])
    expect(await ask(certificate, path)).toBe(403);
});

test("a node that answers at a peer's address is not taken for that peer", async () => {
  await eventually(async () => {
    const [peer] = (await hub.admin('/v1/status')).json().site.peers;
    expect(peer.problem).toBe(`it is ${hub.nodeName}, not ${friend}`);
    expect(peer.state).not.toBe('live');
  });
});

const asFriend = { groups: ['system:nodes'] };
const foreign = async () => issue(await createAuthority('kubernetes'), `system:node:${friend}`, asFriend);
const expired = () => cluster.nodeCertificate(friend, { notAfter: new Date(Date.now() - 60_000) });

/** A node's own certificate is no CA. */
async function signedByNode() {
  const signer = await cluster.nodeCertificate('stranger');
  const { cert, key } = await issue(signer, `system:node:${friend}`, asFriend);
  return { cert: cert + signer.cert, key };
}

test.each([
  ['no certificate', async () => ({}), 'shows no certificate'],
  ["another cluster's certificate", foreign, 'CA'],
  ['a certificate that a node has signed', signedByNode, 'CA'],
  ['an expired certificate', expired, 'has expired'],
  ["a user's certificate", () => cluster.certificate(`system:node:${friend}`), "not a node's client"],
  ['a serving certificate', () => cluster.nodeCertificate(friend, { hosts: ['a'] }), "not a node's client"],
  ['a node outside the roster', () => cluster.nodeCertificate('stranger'), 'stranger is not in'],
  ['TLS 1.2', async () => ({ ...(await cluster.nodeCertificate(friend)), maxVersion: 'TLSv1.2' }), 'TLS 1.3'],
])('%s is refused, with one line in the log', async (_, make, why) => {
  const options = (await make()) as ConnectionOptions;
  const before = await hub.metric('outpost_site_refusals_total');
  expect(await Promise.all(times(3, () => ask(options)))).toEqual(['closed', 'closed', 'closed']);
  await eventually(async () => expect(await hub.metric('outpost_site_refusals_total')).toBe(before + 3));
  await eventually(() => expect(linesWith(why)).toHaveLength(1));
});

test('junk and silence are closed', async () => {
  await Promise.all([closed(dial().end('GET / HTTP/1.1\r\n\r\n')), closed(dial())]);
  await eventually(() => expect(linesWith('does not finish')).toHaveLength(1));
});

test('a flood is held to the limit, and neither a peer nor the node is shut out', async () => {
  const flood = times(4 * PORT_LIMITS.unproven.address, dial);
  await Promise.all(flood.map((socket) => once(socket.resume(), 'connect')));
  await eventually(() => expect(linesWith('too many connections')).toHaveLength(1));
  expect((await hub.client().request('/version')).status).toBe(200);
  expect(await ask(await cluster.nodeCertificate(friend))).toBe(200);
  await eventually(() => flood.every((socket) => socket.destroyed));
});
