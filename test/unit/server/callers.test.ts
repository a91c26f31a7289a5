import { once } from 'node:events';
import { copyFileSync, rmSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { networkInterfaces } from 'node:os';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { yielder } from '../../../src/base/proc.ts';
import { isOnHost } from '../../../src/server/peer-credentials/processes.ts';
import { findOwners } from '../../../src/server/peer-credentials/sockets.ts';
import { Client, eventually, run, tempDir } from '../../support/index.ts';
import { type Front, startFront } from './front.ts';

let front: Front;
beforeAll(async () => {
  front = await startFront();
});
afterAll(() => front.listeners.close());

const kindOf = async (client: Client, headers = {}) => (await client.json('/api', { headers })).caller.kind;
const kindBy = async (command: string[]) => JSON.parse(await run(command)).caller.kind;
const curl = () => ['curl', '-sS', '--noproxy', '*', `${front.url}/api`];
const get = (...headers: string[]) =>
  front.raw('GET /api HTTP/1.1', 'Host: localhost', 'Connection: close', ...headers);

describe('on the plain port', () => {
  test('a trusted executable is the node, named by its path or its file name', async () => {
    expect(await kindOf(front.plain)).toBe('node');
    expect(await kindBy(curl())).toBe('node');
  });

  test('so it is from a dual-stack socket, and over IPv6 where the machine has it', async () => {
    const hasIpv6 = networkInterfaces().lo?.some(({ address }) => address === '::1');
    for (const host of hasIpv6 ? ['[::ffff:127.0.0.1]', '[::1]'] : ['localhost']) {
      expect(await kindOf(new Client({ url: `http://${host}:${front.proxyPort}` }))).toBe('node');
    }
  });

  test('many connections at once are each told apart', async () => {
    const kinds = await Promise.all(Array.from({ length: 100 }, () => kindOf(front.plain.with({}))));
    expect(new Set(kinds)).toEqual(new Set(['node']));
  });

  test('another executable is anonymous whatever its User-Agent, and the log says why', async () => {
    const copy = join(tempDir('bin'), 'fetcher');
    copyFileSync((await run(['sh', '-c', 'command -v curl'])).trim(), copy);
    expect(await kindBy([copy, ...curl().slice(1), '-A', 'kubelet/v1.34.3'])).toBe('anonymous');
    expect(front.log.lines.at(-1)).toMatch(/not the node.*--trusted-executables/);
    rmSync(copy);
  });

  test("a token is never exchanged for the node's identity", async () => {
    const { caller, headers } = await front.plain.with({ token: 'abc' }).json('/api');
    expect(caller).toEqual({ kind: 'token', authorization: 'Bearer abc' });
    expect(headers).not.toHaveProperty('authorization');
  });

  test('an empty Authorization header is anonymous, and two are refused', async () => {
    expect(await get('Authorization: ')).toContain('"kind":"anonymous"');
    expect(await get('Authorization: ', 'authorization: Bearer b')).toMatch(/^HTTP\/1.1 400.*two Authorization/s);
  });

  test('a token in a WebSocket subprotocol keeps the upgrade from being the node', async () => {
    const upgrade = (protocol: string) =>
      front.raw(
        'GET /api/v1/namespaces/a/pods/b/exec HTTP/1.1',
        'Host: localhost',
        'Connection: Upgrade',
        'Upgrade: websocket',
        'Sec-WebSocket-Protocol: v5.channel.k8s.io',
        `Sec-WebSocket-Protocol: ${protocol}`,
      );
    expect(await upgrade('v4.channel.k8s.io')).toMatch(/node$/);
    expect(await upgrade('base64url.bearer.authorization.k8s.io.YWJj')).toMatch(/anonymous$/);
  });

  test('a DNS name that points at loopback does not lead to the node', async () => {
    expect(await kindOf(front.plain, { host: `rebound.example:${front.proxyPort}` })).toBe('anonymous');
    expect(await kindOf(front.plain, { host: '127.0.0.1.example' })).toBe('anonymous');
  });

  test('a client that has left has no owner', async () => {
    const server = createServer({ allowHalfOpen: true, pauseOnConnect: true }).listen(0, '127.0.0.1');
    await once(server, 'listening');
    const client = connect((server.address() as any).port, '127.0.0.1');
    const [[socket]] = await Promise.all([once(server, 'connection'), once(client, 'connect')]);
    await eventually(async () => (await findOwners([socket], yielder())).get(socket)?.uid === process.getuid!());
    await once(client.destroy(), 'close');
    expect((await findOwners([socket], yielder())).size).toBe(0);
    socket.destroy();
    server.close();
  });
});

test('on the secure port nobody is the node', async () => {
  expect(await kindOf(front.secure)).toBe('anonymous');
  expect(await kindBy(['curl', '-sSk', '--http2', '--noproxy', '*', `${front.secureUrl}/api`])).toBe('anonymous');
});

test('impersonation is flagged and its repeats survive, while hop-by-hop headers and second Accepts do not', async () => {
  const answer = await get('IMPERSONATE-Group: a', 'Impersonate-Group: b', 'Accept: x', 'Accept: y', 'TE: trailers');
  const { impersonating, headers } = JSON.parse(answer.split('\r\n\r\n')[1]);
  expect({ impersonating, headers }).toEqual({
    impersonating: true,
    headers: { 'impersonate-group': ['a', 'b'], accept: 'x' },
  });
});

describe('a trusted executable', () => {
  const facts = (cgroup: string, uid = '0\t0\t0\t0', pids = '7') => ({
    status: `Name:\tx\nUid:\t${uid}\nNSpid:\t${pids}\n`,
    cgroup,
  });
  const hub = facts('0::/system.slice/outpost.service\n');
  const uid = '0f1e2d3c-aaaa-bbbb-cccc-0123456789ab';

  test.each(['0::/system.slice/kubelet.service', '0::/podruntime.slice/kubelet', '0::/user.slice/session-1.scope'])(
    'counts in %s',
    (cgroup) => expect(isOnHost(facts(cgroup), hub)).toBe(true),
  );

  test.each([
    `0::/kubepods.slice/kubepods-pod${uid.replaceAll('-', '_')}.slice/cri-containerd-1.scope`,
    `5:cpu:/\n4:memory:/kubepods/besteffort/pod${uid}/1`,
    `0::/../../pod${uid}/1`,
  ])('does not count in %j', (cgroup) => expect(isOnHost(facts(cgroup), hub)).toBe(false));

  test("does not count as another user, setuid or not, nor in another container's pid namespace", () => {
    expect(isOnHost(facts('0::/', '54321\t0\t0\t0'), hub)).toBe(false);
    expect(isOnHost(facts('0::/docker/1', undefined, '7\t1'), hub)).toBe(false);
    expect(isOnHost({ status: '', cgroup: '0::/' }, hub)).toBe(false);
  });
});
