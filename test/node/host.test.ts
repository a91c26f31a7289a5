import { afterEach, expect, test } from '@jest/globals';
import {
  createAuthority,
  Daemon,
  eventually,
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
  const spawnHub = (flags: Flags, launcher: string[] = []) => {
    const command = [...launcher, ...outpostCommand, ...toArguments({ kubeconfig, 'root-dir': root, ...flags })];
    const hub = new Daemon(command, { enter });
    started.push(hub.start());
    return hub;
  };
  return {
    root,
    sh,
    ca,
    node,
    /** The status that a pod gets at this address. Offline, that is 503. */
    asPod: (host: string) =>
      sh(
        `curl -sS --noproxy '*' -o /dev/null -w '%{http_code}' --cacert ${root}/pki/ca.crt 'https://${host}:10268/api'`,
      ),
    spawnHub,
    async startHub(flags: Flags = {}) {
      const hub = spawnHub(flags);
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
    '169.254.2.1:10270',
    '[::1]:10261',
  ]);
  const screen = () => sh(`${outpostCommand.join(' ')} status`);
  await eventually(async () => expect(await screen()).toContain("not forwarded: the Service's address is not known"));

  await hub.stop();
  await startHub({ 'bind-address': '::1' });
  expect(await asPod('[fd00::2:1]')).toBe('503');
  expect(await sh(`${outpostCommand.join(' ')} status --bind-address=::1`)).toContain('https://[fd00::2:1]:10268');
});

test('the address for pods comes back when its interface is deleted, or a network manager flushes it', async () => {
  const harmed = async (harm: string) => {
    const { sh, asPod, startHub } = await startMachine();
    await startHub();
    await sh(harm);
    expect(await eventually(() => asPod('169.254.2.1'), { interval: 500 })).toBe('503');
  };
  await Promise.all(['ip link delete hub-dummy0', 'ip address flush dev hub-dummy0'].map(harmed));
});

test("in a root directory that others use, the hub leaves the mode and another CA's file alone", async () => {
  const { root, sh, startHub } = await startMachine();
  const { cert } = await createAuthority('kubernetes');
  await sh(`cd ${root}; chmod 755 .; mkdir pki manifests; printf %s '${cert}' >pki/ca.crt`);
  await startHub();
  expect(await sh(`cd ${root}; stat -c %a . cache pki/local.pem; cat pki/ca.crt`)).toBe(`755\n700\n600\n${cert}`);
});

test("the command line that Yurthub's installer writes starts the hub, with the certificate that Yurthub left", async () => {
  const { sh, ca, node, startHub } = await startMachine();
  // The installer deletes the bootstrap file once the node has joined.
  await sh(`mount -t tmpfs none /var/lib; mkdir -p /var/lib/yurthub/pki /var/lib/etc/kubernetes/pki
    printf %s '${node.cert}${node.key}' >/var/lib/yurthub/pki/yurthub-current.pem
    printf %s '${ca.cert}' >/var/lib/etc/kubernetes/pki/ca.crt; mount -t overlay none -o lowerdir=/var/lib/etc:/etc /etc`);
  const flags = {
    ...{ kubeconfig: undefined, 'root-dir': undefined, 'node-name': 'edge', 'nodepool-name': 'shop' },
    ...{ 'server-addr': 'https://127.0.0.1:1', 'bootstrap-file': '/var/lib/yurthub/bootstrap-hub.conf' },
    ...{ 'bind-address': '127.0.0.1', 'working-mode': 'edge', namespace: 'kube-system', v: 2 },
  };
  const credentials = async () => JSON.parse(await sh("curl -sf --noproxy '*' 127.0.0.1:10267/v1/status")).credentials;
  const hub = await startHub(flags);
  const inherited = await credentials();
  expect(inherited).toEqual({ kind: 'certificate', source: expect.any(String), expires: expect.any(String) });

  await eventually(() => sh('test -e /var/lib/outpost/pki/client.pem'));
  await hub.stop();
  await sh('rm -r /var/lib/yurthub');
  await startHub(flags);
  expect(await credentials()).toEqual(inherited);
});

test("only kubelet is the node, and not as another user or in a container's pid namespace", async () => {
  const { sh, startHub } = await startMachine();
  const hub = await startHub({ v: 4 });
  await sh('mount -t tmpfs none /mnt; cp "$(command -v curl)" /mnt/kubelet');
  const callers = {
    kubelet: '/mnt/kubelet',
    curl: 'curl',
    user: 'setpriv --reuid=54321 /mnt/kubelet',
    container: 'unshare --pid --fork /mnt/kubelet',
  };
  for (const [name, as] of Object.entries(callers)) await sh(`${as} -qsS --noproxy '*' http://127.0.0.1:10261/${name}`);
  await hub.until(() => hub.logs().includes('/container'));
  const seen = [...hub.logs().matchAll(/"path":"\/(\w+)".*"caller":"(\w+)"/g)].map((match) => match.slice(1));
  expect(Object.fromEntries(seen)).toEqual({
    kubelet: 'node',
    curl: 'anonymous',
    user: 'anonymous',
    container: 'anonymous',
  });
});

test('the hub answers the connection that waited on a socket from systemd, and ignores one off loopback', async () => {
  const { sh, spawnHub } = await startMachine();
  const systemd = ['systemd-socket-activate', '--listen=0.0.0.0:9000', '--listen=127.0.0.1:10261'];
  const hub = spawnHub({ v: 4, 'trusted-executables': 'curl' }, systemd);
  await hub.until(() => hub.logs().includes('Listening on 127.0.0.1:10261'));
  expect(await sh("curl -sS --noproxy '*' http://127.0.0.1:10261/api")).toContain('ServiceUnavailable');
  await hub.until(() => hub.logs().includes('"caller":"node"'));
  expect(hub.logs()).toMatch(/0.0.0.0:9000.*ignoring a socket|ignoring a socket.*0.0.0.0:9000/);
  expect(await sh("curl -sS --noproxy '*' 'http://[::1]:10261/api'")).toContain('ServiceUnavailable');
  await expect(sh("curl -sS --noproxy '*' http://127.0.0.1:9000/api")).rejects.toThrow('connect');
});

test("after an edit of proxy-port, the hub still answers on systemd's socket, where kubelet dials", async () => {
  const { sh, spawnHub } = await startMachine();
  const hub = spawnHub({ 'proxy-port': 10300 }, ['systemd-socket-activate', '--listen=127.0.0.1:10261']);
  await hub.until(() => hub.logs().includes('Listening on 127.0.0.1:10261'));
  const ask = (port: number) => sh(`curl -sS --noproxy '*' http://127.0.0.1:${port}/api`);
  expect(await ask(10261)).toContain('ServiceUnavailable');
  await hub.until(() => hub.logs().includes('the hub is ready'));
  expect(await ask(10300)).toContain('ServiceUnavailable');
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
