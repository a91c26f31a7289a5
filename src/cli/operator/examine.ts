import { inspectCache } from '../../cache/inspect.ts';
import { surveyCache } from '../../cache/survey.ts';
import type { HubStatus } from '../../hub.ts';
import type { Survey } from '../../kube/survey.ts';
import { checkEviction } from '../../node/doctor/eviction.ts';
import { type Finding, fail, orOk, warn } from '../../node/doctor/finding.ts';
import { checkAddresses, checkDisk, checkKubelet, checkPorts, checkService } from '../../node/doctor/host.ts';
import { checkCredentials, checkIdentity, checkLink } from '../../node/doctor/link.ts';
import { checkPermissions, permissionsFor } from '../../node/doctor/permissions.ts';
import { describeVerdict, judgeReboot } from '../../node/doctor/reboot.ts';
import { findKubelet, runningKubelet } from '../../node/install/kubelet.ts';
import type { Settings } from '../settings/index.ts';
import { fetchStatus } from '../status/client.ts';
import type { Connection, OpenSite } from './site.ts';

const ANSWER_MS = 30_000;
const SEE_STATUS = 'see `outpost status` and `journalctl -u outpost`';

type Check = () => Finding | Finding[] | Promise<Finding | Finding[]>;

/** Runs every check that can run. One that throws is a failure, and stops only those that depend on it. */
export async function examine(settings: Settings, site: OpenSite): Promise<Finding[]> {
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
  findings.push(...(await checkService(status?.version)), ...(await checkPorts(site.endpoints, status !== undefined)));
  await run('disk', 'run this as root', () => checkDisk(settings.rootDir));
  await run('kubelet', 'see `systemctl status kubelet`', () =>
    checkKubelet(kubelet ?? findKubelet(), site.endpoints.kubelet),
  );
  if (status) findings.push(...problemsIn(status));

  let connection: Connection | undefined;
  await run('settings', 'correct the settings, or run `outpost install`', async () => {
    connection = await site.connect();
    return [];
  });
  if (!connection) return findings;
  const { options, send } = connection;
  const signal = AbortSignal.timeout(ANSWER_MS);
  const renew = 'renew them with `kubeadm join`, or give the hub a join-token';
  const usable = await run('credentials', renew, () => checkCredentials(options.credentials, Date.now()));
  const link = await checkLink(send, signal, Date.now);
  findings.push(...link.findings);
  const online =
    usable && link.online && (await run('identity', renew, () => checkIdentity(send, options.nodeName, signal)));

  let survey: Survey | undefined;
  if (settings.workingMode === 'edge') {
    await run('reboot', `run this as root, with the hub and the container runtime running; ${SEE_STATUS}`, async () => {
      const cache = await inspectCache(settings);
      survey = await surveyCache(cache, options.nodeName).finally(() => cache.store.close());
      return describeVerdict(await judgeReboot(survey, kubelet));
    });
  }
  const pods = survey?.pods?.map(({ pod }) => pod) ?? [];
  if (survey?.node && survey.pods) findings.push(...checkEviction(survey.node, pods));
  if (!online) return findings;
  const again = 'run this again';
  await run('permissions', again, () => checkPermissions(send, permissionsFor(options, pods)));
  if (kubelet) await run('pods', again, async () => checkAddresses(kubelet, await site.filtered()));
  return findings;
}

/** What only the running hub knows. */
function problemsIn({ cache, credentials, serving, filtering }: HubStatus): Finding[] {
  const fixes = {
    forbidden: 'grant it: see config/rbac.yaml',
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
    ...(serving.problem ? [warn('hub', `its serving certificate: ${serving.problem}`, SEE_STATUS)] : []),
    ...orOk(inputs, 'filters', 'they have all their inputs'),
  ];
}
