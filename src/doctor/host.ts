import { existsSync, statfsSync, statSync } from 'node:fs';
import { dirname } from 'node:path';
import type { HostPort } from '../base/net.ts';
import { readIfPresent } from '../install/changes.ts';
import { type Installation, isTaken, namesEndpoint } from '../install/installation.ts';
import type { Kubelet } from '../install/kubelet.ts';
import { dropInOf, HUB_SOCKET, HUB_SOCKET_FILE, HUB_UNIT, HUB_UNIT_FILE } from '../install/layout.ts';
import type { RunningContainer } from '../install/runtime.ts';
import { isActive, output } from '../install/systemd.ts';
import { kubeletDropIn } from '../install/units.ts';
import { type Finding, fail, ok, orOk, someOf, warn } from './finding.ts';

const MIN_FREE_BYTES = 64 << 20;
const TMPFS = 0x01021994;
const SEE_LOG = 'read `journalctl -u outpost`, then `systemctl restart outpost`';

export async function checkPorts(endpoints: Installation['endpoints'], hubRuns: boolean): Promise<Finding[]> {
  const problems: Finding[] = [];
  const held = existsSync(HUB_SOCKET_FILE) && (await isActive(HUB_SOCKET));
  for (const [user, endpoint] of Object.entries(endpoints)) {
    if (held && endpoint === endpoints.kubelet) continue;
    if ((await isTaken(endpoint)) === hubRuns) continue;
    const where = `${endpoint.host} port ${endpoint.port}`;
    problems.push(
      hubRuns
        ? fail(
            'ports',
            `nothing listens for ${user} on ${where}`,
            'run `outpost install`, if the settings have changed',
          )
        : fail('ports', `another program has ${where}`, 'stop it (is it Yurthub?), or set another port'),
    );
  }
  const ports = Object.values(endpoints).map(({ port }) => port);
  return orOk(problems, 'ports', `${ports.join(', ')} are ${hubRuns ? 'open' : 'free for the hub'}`);
}

export async function checkService(version: string | undefined): Promise<Finding[]> {
  if (version === undefined)
    return [fail('hub', 'it is not running, or not ready', `run \`outpost install\`, or ${SEE_LOG}`)];
  const enabled = (): Promise<boolean> =>
    output('systemctl', 'is-enabled', HUB_UNIT).then(
      () => true,
      () => false,
    );
  if (existsSync(HUB_UNIT_FILE) && !(await enabled())) {
    return [warn('hub', `${HUB_UNIT} is not enabled`, `run \`systemctl enable ${HUB_UNIT}\``)];
  }
  if (existsSync(HUB_SOCKET_FILE) && !(await isActive(HUB_SOCKET))) {
    return [
      warn('hub', `${HUB_SOCKET} is not active, so another program could take kubelet's port`, 'run `outpost install`'),
    ];
  }
  return [ok('hub', `version ${version} is running`)];
}

export function checkDisk(dir: string): Finding[] {
  if (!existsSync(dir))
    return [fail('disk', `${dir} does not exist`, `start the hub, and let it write to ${dirname(dir)}`)];
  const { type, bavail, bsize } = statfsSync(dir);
  const free = `${dir} has ${Math.floor((bavail * bsize) / 2 ** 20)} MiB free`;
  const problems: Finding[] = [];
  if (type === TMPFS)
    problems.push(fail('disk', `${dir} is in memory, so a reboot empties it`, 'set root-dir to a disk'));
  if (bavail * bsize < MIN_FREE_BYTES) problems.push(fail('disk', `${free}, too little`, 'free some space there'));
  if (statSync(dir).mode & 0o077)
    problems.push(
      warn('disk', `other users can enter ${dir}`, 'set root-dir to a directory of its own, with mode 0700'),
    );
  return orOk(problems, 'disk', free);
}

export function checkKey(kind: 'tpm' | 'file' | 'plain', hasTpm: boolean): Finding {
  if (kind === 'tpm') return ok('key', "the TPM seals the cache's key");
  if (kind === 'file') return ok('key', "the cache's key is the one in cache-key-file");
  const message = "the cache's key lies beside it, so whoever has the disk can read the Secrets";
  return hasTpm
    ? warn('key', message, 'run `outpost install`, which seals it')
    : ok('key', `there is no TPM: ${message}`);
}

export async function checkKubelet(kubelet: Kubelet, hub: HostPort): Promise<Finding[]> {
  const { kubeconfig = '', unit } = kubelet;
  const reinstall = 'run `outpost install`';
  if (!namesEndpoint(kubeconfig, hub)) {
    return [
      fail('kubelet', `its kubeconfig ${kubeconfig} does not name the hub, so nothing is cached for it`, reinstall),
    ];
  }
  if (kubelet.bootstraps) {
    const message = `with --bootstrap-kubeconfig it may exit, or overwrite ${kubeconfig}, at its next start`;
    return [fail('kubelet', message, `${reinstall}, or give it \`--bootstrap-kubeconfig=\``)];
  }
  const dropIn = readIfPresent(dropInOf(unit));
  if (dropIn && dropIn !== kubeletDropIn(await output('systemctl', 'cat', unit))) {
    return [warn('kubelet', `the command in ${unit} has changed, and the hub's drop-in hides that`, reinstall)];
  }
  return [ok('kubelet', `it goes through the hub, by ${kubeconfig}`)];
}

/** `old` are the containers that would be given another API address if they started now. */
export function checkAddresses(old: readonly RunningContainer[]): Finding {
  if (old.length === 0) return ok('pods', 'each has the API address that the filters give');
  const pods = someOf([...new Set(old.map(({ pod }) => pod))].sort());
  const message = `${pods} started with another API address, so what they read is not cached`;
  return warn('pods', message, 'run `outpost install --restart-pods`');
}
