import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { Duplex } from 'node:stream';
import { text } from 'node:stream/consumers';
import { connect as connectTls } from 'node:tls';
import { afterEach, expect, test } from '@jest/globals';
import { openLocalCa } from '../../../src/host/pki/local-ca.ts';
import { serverNameIn } from '../../../src/server/forward/client-hello.ts';
import { LIMITS } from '../../../src/server/limits.ts';
import { attempt, Client, eventually, freePort, tempDir } from '../../support/index.ts';
import { recordingLog, startFront } from './front.ts';

const local = await openLocalCa(tempDir('pki'), ['127.0.0.1'], recordingLog());
const cleanups: (() => unknown)[] = [];
afterEach(() => Promise.all(cleanups.splice(0).map((clean) => clean())));

/** The hub's certificate counts as cluster-signed and lacks the name `other`. The server echoes what it gets. */
async function startForwarding() {
  const server = createServer({ allowHalfOpen: true }, (socket) => socket.on('error', () => {}).pipe(socket));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const [front, port] = [await startFront(), await freePort()];
  const listeners = new Set<(online: boolean) => void>();
  await front.listeners.forward({
    host: '127.0.0.1',
    port,
    link: {
      online: true,
      onChange: (listener) => {
        listeners.add(listener);
        return () => listeners.delete(listener);
      },
    },
    clusterIP: () => '127.0.0.1',
    offer: (name) => (name === 'other' ? undefined : { certificate: local.serving }),
    dial: async () => {
      const socket = connect((server.address() as any).port, '127.0.0.1').on('error', () => {});
      await once(socket, 'connect');
      return socket;
    },
  });
  cleanups.push(
    () => front.listeners.close(),
    () => server.close(),
  );
  return {
    front,
    port,
    unserved: () => front.listeners.report().unserved,
    dial: () => connect({ port, host: '127.0.0.1', allowHalfOpen: true }).on('error', () => {}),
    cutLink: () => {
      for (const listener of listeners) listener(false);
    },
  };
}

function helloFor(servername?: string) {
  return new Promise<Buffer>((resolve) => {
    const client = connectTls({ servername, socket: new Duplex({ read() {}, write: resolve }) as Socket });
    cleanups.push(() => client.destroy());
  });
}

test('the name in a ClientHello is found, and a cut or damaged one never throws', async () => {
  const hello = await helloFor('kubernetes.default.svc');
  expect([serverNameIn(hello), serverNameIn(await helloFor())]).toEqual(['kubernetes.default.svc', '']);
  for (let at = 0; at < hello.length; at++) {
    expect(serverNameIn(hello.subarray(0, at))).toBeUndefined();
    for (const byte of [0, 255]) expect(() => serverNameIn(Buffer.from(hello).fill(byte, at, at + 1))).not.toThrow();
  }
});

test('a relay is byte for byte, also of a ClientHello in pieces and after a half-close', async () => {
  const { dial, unserved } = await startForwarding();
  const sent = Buffer.concat([await helloFor('other'), Buffer.alloc(1 << 20, 'more')]);
  const socket = dial().setNoDelay();
  for (let at = 0; at < 20; at++)
    await new Promise((resolve) => socket.write(sent.subarray(at, at + 1), () => setImmediate(resolve)));
  socket.end(sent.subarray(20));
  expect(Buffer.concat(await socket.toArray()).equals(sent)).toBe(true);
  const entry = { outcome: 'relayed', reason: 'unknown-name', count: 1, open: 0 };
  await eventually(() => expect(unserved()).toMatchObject([entry]));
});

test("relays count against the pod's streams, and end when the link drops", async () => {
  const { streams } = LIMITS;
  cleanups.push(() => Object.assign(LIMITS, { streams }));
  LIMITS.streams = 1;
  const { dial, cutLink, front } = await startForwarding();
  const first = dial();
  first.write('one');
  await once(first, 'data');
  expect(await text(dial().end('two')).catch(() => '')).toBe('');
  expect(front.log.lines.at(-1)).toContain('too many open streams');
  cutLink();
  await eventually(() => expect(front.listeners.report().openRequests).toBe(0));
  expect(await text(dial().end('three'))).toBe('three');
});

test('a client that accepts the hub is served, and one that leaves without a word is relayed next time', async () => {
  const { port, unserved, dial } = await startForwarding();
  await attempt(['curl', '-s', '--noproxy', '*', '--insecure', `https://127.0.0.1:${port}/api`]);
  expect(unserved()).toEqual([]);
  await expect(new Client({ url: `https://127.0.0.1:${port}` }).json('/api')).rejects.toThrow('verify');
  await eventually(() =>
    expect(unserved()).toMatchObject([{ pid: process.pid, outcome: 'failed', reason: 'handshake' }]),
  );
  const hello = await helloFor();
  const again = dial();
  again.write(hello);
  expect(await once(again, 'data')).toEqual([hello]);
});

test("on the hub's own port, a client without the CA is reported, and a check that the port is open is not", async () => {
  const { front, unserved } = await startForwarding();
  await text(connect(front.proxySecurePort, '127.0.0.1').end());
  await attempt(['curl', '-s', '--noproxy', '*', `${front.secureUrl}/api`]);
  await eventually(() => expect(unserved()).toMatchObject([{ address: '127.0.0.1', reason: 'lacks-ca', count: 1 }]));
});
