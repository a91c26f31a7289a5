import { afterEach, expect, test } from '@jest/globals';
import {
  createAuthority,
  Daemon,
  type Flags,
  issue,
  outpostCommand,
  run,
  tempDir,
  toArguments,
  writeKubeconfig,
} from '../support/index.ts';

const started: Daemon[] = [];
afterEach(() => Promise.all(started.splice(0).map((daemon) => daemon.stop())));

/** A network and mount namespace with nothing but loopback: no API server, and no way out. */
async function startMachine() {
  const holder = new Daemon(['unshare', '--net', '--mount', 'sh', '-c', 'ip link set lo up; echo up; exec sleep 600']);
  started.push(holder.start());
  await holder.until(() => holder.logs().includes('up'));
  const enter = ['nsenter', `--target=${holder.pid}`, '--net', '--mount'];
  const ca = await createAuthority('cluster');
  const node = await issue(ca, 'system:node:edge', { groups: ['system:nodes'] });
  const kubeconfig = writeKubeconfig({ url: 'https://127.0.0.1:1', ca: ca.cert, ...node });
  const root = tempDir('hub');
  const sh = (script: string) => run(['sh', '-ec', script], { enter });
  return {
    root,
    sh,
    /** The status that a pod gets at this address. Offline, that is 503. */
    asPod: (host: string) =>
      sh(
        `curl -sS --noproxy '*' -o /dev/null -w '%{http_code}' --cacert ${root}/pki/ca.crt 'https://${host}:10268/api'`,
      ),
    async startHub(flags: Flags = {}) {
      const hub = new Daemon([...outpostCommand, ...toArguments({ kubeconfig, 'root-dir': root, ...flags })], {
        enter,
      });
      started.push(hub.start());
      await hub.until(() => hub.logs().includes('the hub is ready'));
      return hub;
    },
  };
}

test('the hub makes its address for pods, keeps the plain port off it, and follows a change to IPv6', async () => {
  const { sh, asPod, startHub } = await startMachine();
  const hub = await startHub();
  expect(await sh('ip -o address show dev hub-dummy0')).toContain('169.254.2.1/32');
  expect(await asPod('169.254.2.1')).toBe('503');
  const listening = (await sh('ss -Hltn')).match(/\S+:102\d\d/g)!.sort();
  expect(listening).toEqual([
    '127.0.0.1:10261',
    '127.0.0.1:10267',
    '127.0.0.1:10268',
    '169.254.2.1:10268',
    '[::1]:10261',
  ]);

  await hub.stop();
  await startHub({ 'bind-address': '::1' });
  expect(await asPod('[fd00::2:1]')).toBe('503');
  expect(await sh(`${outpostCommand.join(' ')} status --bind-address=::1`)).toContain('https://[fd00::2:1]:10268');
});

test("curl is the node as root, but not as another user or in a container's pid namespace", async () => {
  const { sh, startHub } = await startMachine();
  const hub = await startHub({ v: 4 });
  const callers = { root: '', user: 'setpriv --reuid=54321', container: 'unshare --pid --fork' };
  for (const [name, as] of Object.entries(callers))
    await sh(`${as} curl -qsS --noproxy '*' http://127.0.0.1:10261/${name}`);
  await hub.until(() => hub.logs().includes('/container'));
  const seen = [...hub.logs().matchAll(/"path":"\/(\w+)".*"caller":"(\w+)"/g)].map((match) => match.slice(1));
  expect(Object.fromEntries(seen)).toEqual({ root: 'node', user: 'anonymous', container: 'anonymous' });
});

test('on a full disk the hub starts and says so, and on a read-only one it keeps the CA that it has', async () => {
  const { root, sh, asPod, startHub } = await startMachine();
  await sh(`mount -t tmpfs -o size=1m none ${root}; head -c 1048576 /dev/zero > ${root}/ballast`);
  const full = await startHub();
  expect(full.logs()).toContain('cannot save the certificate');
  expect(await sh("curl -sSk --noproxy '*' https://169.254.2.1:10268/api")).toContain('ServiceUnavailable');
  await full.stop();

  await sh(`rm ${root}/ballast`);
  await (await startHub()).stop();
  await sh(`mount -o remount,ro ${root}`);
  await startHub();
  expect(await asPod('169.254.2.1')).toBe('503');
});
