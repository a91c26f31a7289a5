import { existsSync } from 'node:fs';
import { checkEviction } from '../../doctor/eviction.ts';
import { type Finding, fail, orOk, warn } from '../../doctor/finding.ts';
import { checkAddresses, checkDisk, checkKey, checkKubelet, checkPorts, checkService } from '../../doctor/host.ts';
import { checkCredentials, checkIdentity, checkLink } from '../../doctor/link.ts';
import { type OfflineReadiness, readinessOnDisk } from '../../doctor/offline-readiness.ts';
import { checkPermissions, grant, permissionsFor } from '../../doctor/permissions.ts';
import { describeVerdict, judgeReboot } from '../../doctor/reboot.ts';
import { surroundingsOf } from '../../doctor/self-check.ts';
import { checkSite } from '../../doctor/site.ts';
import { fetchRehearsal } from '../../doctor/socket.ts';
import type { HubStatus } from '../../hub.ts';
import { findKubelet, runningKubelet } from '../../install/kubelet.ts';
import { withOldAddress } from '../../install/pods.ts';
import { Runtime } from '../../install/runtime.ts';
import { keyKind } from '../../store/key.ts';
import { storeOptions } from '../../store/protocol.ts';
import { TPM_DEVICE } from '../../store/tpm.ts';
import type { Settings } from '../settings/index.ts';
import { fetchStatus } from '../status.ts';
import type { NodeClient, OpenInstallation } from './installation.ts';

const ANSWER_MS = 30_000;
const SEE_STATUS = 'see `outpost status` and `journalctl -u outpost`';
const QUICKER_PROBES = 'run `outpost install --heartbeat-failed-retry=1 --heartbeat-timeout-seconds=3`';

type Check = () => Finding | Finding[] | Promise<Finding | Finding[]>;

/** Runs every check that can run. One that throws is a failure, and stops only those that depend on it. */
export async function examine(settings: Settings, installation: OpenInstallation): Promise<Finding[]> {
  const findings: Finding[] = [];
  const run = async (name: string, fix: string, check: Check): Promise<boolean> => {
    try {
      findings.push(...[await check()].flat());
      return true;
    } catch (error) {
      findings.push(fail(name, (error as Error).message, fix));
      return false;
    }
  };

  const status = await fetchStatus(settings).catch(() => undefined);
  const kubelet = runningKubelet();
  findings.push(
    ...(await checkService(status?.version)),
    ...(await checkPorts(installation.endpoints, status !== undefined)),
  );
  await run('disk', 'run this as root', () => checkDisk(settings.rootDir));
  findings.push(checkKey(keyKind(storeOptions(settings)), existsSync(TPM_DEVICE)));
  await run('kubelet', 'see `systemctl status kubelet`', () =>
    checkKubelet(kubelet ?? findKubelet(), installation.endpoints.kubelet),
  );
  if (status) findings.push(...problemsIn(status), ...(status.site ? checkSite(status.site) : []));

  let connection: NodeClient | undefined;
  await run('settings', 'correct the settings, or run `outpost install`', async () => {
    connection = await installation.connect();
    return [];
  });
  if (!connection) return findings;
  const { options, send } = connection;
  const signal = AbortSignal.timeout(ANSWER_MS);
  const renew =
    'run `kubeadm token create` on the control plane, and give that token to `outpost install` as --join-token';
  const usable = await run('credentials', renew, () => checkCredentials(options.credentials, options.clock.date()));
  const link = await checkLink(send, signal, options.clock.date);
  findings.push(...link.findings);
  const online =
    usable && link.online && (await run('identity', renew, () => checkIdentity(send, options.nodeName, signal)));

  const again = 'run this again';
  let outdated: Set<string> | undefined;
  if (online && kubelet) {
    await run('pods', again, async () => {
      const old = await withOldAddress(
        await new Runtime(kubelet.runtimeEndpoint).running(),
        await installation.filtered(),
      );
      outdated = new Set(old.map(({ podUid }) => podUid));
      return checkAddresses(old);
    });
  }

  const noRehearsal = ({ message }: Error): undefined => {
    const fix = 'run this as root; if the hub is older than this command, run `outpost install`';
    findings.push(warn('clients', `their requests cannot be rehearsed: ${message}`, fix));
  };
  let readiness: OfflineReadiness | undefined;
  if (settings.workingMode === 'edge') {
    await run('reboot', `run this as root, with the hub and the container runtime running; ${SEE_STATUS}`, async () => {
      const rehearsal = status && (await fetchRehearsal(settings.rootDir).catch(noRehearsal));
      const evidence = rehearsal ?? { readiness: await readinessOnDisk(options) };
      readiness = evidence.readiness;
      return describeVerdict(
        await judgeReboot(evidence, kubelet, { ...surroundingsOf(options, rehearsal && status), outdated }),
      );
    });
  }
  const pods = readiness?.pods?.map(({ pod }) => pod) ?? [];
  if (readiness?.node && readiness.pods) findings.push(...checkEviction(readiness.node, pods));
  if (online) await run('permissions', again, () => checkPermissions(send, permissionsFor(options, pods)));
  return findings;
}

/** What only the running hub knows. */
function problemsIn({ cache, credentials, serving, filtering, forwarding, leases }: HubStatus): Finding[] {
  const fixes = {
    forbidden: grant(),
    missing: 'bring the link up once, so that the hub can read and cache it',
    mistake: 'correct that entry of the ConfigMap',
  };
  const inputs = filtering.problems.map(({ input, reason, filters, message }) => {
    const users = filters.length > 0 ? `, which ${filters.join(', ')} would use,` : '';
    return warn(
      'filters',
      `${input}${users} ${reason === 'mistake' ? 'has a' : 'is'} ${reason}: ${message}`,
      fixes[reason],
    );
  });
  return [
    ...(cache?.problem ? [fail('disk', `nothing is being saved: ${cache.problem}`, 'free or repair the disk')] : []),
    ...(credentials.problem ? [fail('hub', `it has no credentials: ${credentials.problem}`, SEE_STATUS)] : []),
    ...(forwarding?.problem
      ? [warn('ports', `the kubernetes Service is not forwarded: ${forwarding.problem}`, SEE_STATUS)]
      : []),
    ...(serving.problem ? [warn('hub', `its serving certificate: ${serving.problem}`, SEE_STATUS)] : []),
    ...(leases?.problem ? [warn('clients', leases.problem, QUICKER_PROBES)] : []),
    ...(filtering.waiting ?? []).map(({ message }) => warn('filters', message, 'it applies when the link is back')),
    ...orOk(inputs, 'filters', 'they have all their inputs'),
  ];
}
