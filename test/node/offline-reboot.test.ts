import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { configMap, eventually, openShop, type Rig, type Shop, stockPage } from '../support/node/index.ts';
import { createPatients, outpost, secondTag } from './offline-reboot/on-site.ts';

const configMaps = '/api/v1/namespaces/default/configmaps';
const patiently = { timeout: 150_000 };

let shop: Shop;
let rig: Rig;
let readOnline: any;
let containers: string[];
let patients: Awaited<ReturnType<typeof createPatients>>;

const runningContainers = async () => Promise.all(Object.values(shop.pods).map((pod) => rig.containerOf(pod)));

/** READY, STATUS and RESTARTS, as `outpost pods` has them. */
const stateOf = async (name: string) => (await outpost(rig, `pods -n default ${name}`)).rows[1].slice(1, 4).join(' ');
const slowly = { timeout: 60_000, interval: 500 };

/** How often the cluster has heard that the pod's container started. */
async function startsReported({ metadata }: any) {
  const selector = `involvedObject.uid=${metadata.uid},reason=Started`;
  const events = await rig.cluster.admin.list(`/api/v1/events?fieldSelector=${encodeURIComponent(selector)}`);
  return events.reduce((sum, { count }) => sum + count, 0);
}

beforeAll(async () => {
  shop = await openShop({
    controllers: ['node-lifecycle-controller'],
    controllerFlags: { 'node-monitor-grace-period': '25s', 'node-monitor-period': '2s' },
    kubeletConfig: { nodeLeaseDurationSeconds: 20 },
  });
  rig = shop.rig;
  patients = await createPatients(rig);
  for (const pod of Object.values(shop.pods)) {
    await rig.podReady(pod);
    await eventually(async () => expect(await startsReported(pod)).toBe(1));
  }
  for (const pod of [patients.scales, patients.printer]) await rig.podReady(pod);
  readOnline = await shop.tillReads(configMaps);
}, 300_000);

afterAll(() => rig?.stop());

// These take the time that the cluster needs anyway to give the node up.
describe('with the link down', () => {
  beforeAll(async () => {
    await rig.cutLink();
    // This answer waits until the hub has given up on the link, by when all that came before is on disk.
    await shop.tillReads(configMaps);
  }, 300_000);

  test('`restart` runs the hook and keeps the address, and `logs` has both runs', async () => {
    const address = await shop.addressOf(patients.scales);
    const following = outpost(rig, 'logs scales -f');
    const { stdout, stderr } = await outpost(rig, 'restart scales -o json');
    expect(stderr).toMatch(/^Stopping (main, side|side, main) in default\/scales.\n$/);
    expect(JSON.parse(stdout).status).toMatchObject({ podIP: address, containerStatuses: [{ restartCount: 1 }] });
    await eventually(async () => expect((await outpost(rig, 'logs scales')).stdout).toBe('weighing, after the hook\n'));
    expect((await outpost(rig, 'logs pod/scales --previous --tail 1')).stdout).toBe('weighing, \n');
    expect((await outpost(rig, 'logs scales -c prepare')).stdout).toBe('prepared\n');
    expect(await following).toMatchObject({ code: 0, stdout: expect.stringContaining('weighing, \n') });
  });

  test('`restart` leaves a pod alone that could not get its image again', async () => {
    const container = await rig.containerOf(patients.printer);
    await rig.run(['ctr', '--namespace=k8s.io', 'images', 'remove', secondTag]);
    expect(await outpost(rig, 'restart printer')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining(`might stay down: the image ${secondTag} is not on the node`),
    });
    expect(await rig.containerOf(patients.printer)).toBe(container);
  });
});

describe('after a power cut with no uplink', () => {
  beforeAll(async () => {
    await rig.powerOff();
    await shop.boot('10.244.7.0/24');
    containers = await runningContainers();
  }, 300_000);

  test('the pods run with all their volumes, and reach each other through the Service at new addresses', async () => {
    expect(await shop.addressOf(shop.pods.stock)).toMatch(/^10\.244\.7\./);
    expect(shop.answers()[0]).toBe(stockPage);
  });

  test("kube-proxy runs on kubeadm's ConfigMap, which names the real server", async () => {
    const { data } = await rig.cluster.admin.get('/api/v1/namespaces/kube-system/configmaps/kube-proxy');
    expect(data['kubeconfig.conf']).toContain(rig.serverUrl);
    expect(await rig.sh('ss -Htnp dst 169.254.2.1:10268')).toContain('kube-proxy');
  });

  test('a pod reads the API', async () => {
    expect(await shop.tillReads(configMaps)).toEqual(readOnline);
  });

  test('`pods` has the new addresses, and the readiness that the cluster cannot hear of', async () => {
    await eventually(async () => expect(await stateOf('scales')).toMatch(/^2\/2 Running/), slowly);
    await rig.sh(
      `touch /var/lib/kubelet/pods/${patients.scales.metadata.uid}/volumes/kubernetes.io~empty-dir/notes/jammed`,
    );
    await eventually(async () => expect(await stateOf('scales')).toMatch(/^1\/2 Running/), slowly);
    const { items } = JSON.parse((await outpost(rig, 'pods -o json')).stdout);
    expect(items.map(({ metadata }: any) => metadata.namespace)).toEqual([...Array(5).fill('default'), 'kube-system']);
    expect(items.find(({ metadata }: any) => metadata.name === 'stock').status).toMatchObject({
      podIP: await shop.addressOf(shop.pods.stock),
      containerStatuses: [{ ready: true, restartCount: 1 }],
    });
  });

  test('`pods`, `events` and `logs` tell why a pod keeps failing', async () => {
    await eventually(async () => expect(await stateOf('broken')).toMatch(/^0\/1 (CrashLoopBackOff|Error) /), slowly);
    await eventually(async () => {
      const { rows } = await outpost(rig, 'events -n default --for pod/broken');
      expect(rows.map((row) => row.slice(1, 5).join(' '))).toContain('Warning BackOff Pod/broken queued');
    }, slowly);
    // The restart before the power cut was a repeat of this Event.
    expect((await outpost(rig, 'events --for scales')).stdout).toMatch(/\(x2\) +Normal +Started +Pod\/scales +queued/);
    await eventually(async () => expect((await outpost(rig, 'logs broken')).stdout).toBe('out of paper\n'));
  });

  test('the cluster takes the node for dead, and knows nothing of the reboot', async () => {
    await eventually(async () => {
      expect(await rig.nodeReadiness()).toBe('Unknown');
      expect(await shop.stockEndpoints()).toEqual([{ address: expect.stringMatching(/^10\.244\.0\./), ready: false }]);
    }, patiently);
    expect(await startsReported(shop.pods.stock)).toBe(1);
  });
});

describe('when the link returns', () => {
  beforeAll(() => rig.restoreLink());

  test('the statuses of the node, its pods and the endpoints converge', async () => {
    await shop.untilClusterAgrees();
    expect(await shop.stockEndpoints()).toEqual([{ address: await shop.addressOf(shop.pods.stock), ready: true }]);
    await eventually(async () => expect(await rig.nodeReadiness()).toBe('True'), patiently);
  });

  test('the Events of the offline boot arrive', async () => {
    for (const pod of Object.values(shop.pods)) {
      await eventually(async () => expect(await startsReported(pod)).toBe(2), patiently);
    }
  });

  test('the commands for somebody on site work online too', async () => {
    await eventually(async () => {
      const { rows } = await outpost(rig, 'events -n default --for stock');
      expect(rows.map((row) => row.slice(1, 5).join(' '))).toContain('Normal Started Pod/stock sent');
    }, slowly);
    const gist = ({ status: { phase, podIP, initContainerStatuses, containerStatuses } }: any) => [
      [phase, podIP],
      [...initContainerStatuses, ...containerStatuses].map((it) => [it.containerID, it.ready, it.restartCount]),
    ];
    await eventually(async () => {
      const { stdout } = await outpost(rig, 'pods scales -o json');
      expect(gist(JSON.parse(stdout))).toEqual(gist(await rig.cluster.admin.get(patients.scales)));
    }, slowly);
  });

  test('a pod reads what is new', async () => {
    const created = await rig.cluster.admin.create(configMap({ namespace: 'default', name: 'new' }));
    await eventually(async () => expect(await shop.tillReads(`${configMaps}/new`)).toEqual(created), patiently);
  });

  test('the same containers run on, and no request to the Service has failed', async () => {
    // kube-proxy acts on a change within a second or so. Thirty more requests outlast that.
    const count = shop.answers().length;
    await eventually(() => shop.answers().length > count + 30);
    expect(new Set(shop.answers())).toEqual(new Set([stockPage]));
    expect(await runningContainers()).toEqual(containers);
  });
});

describe('after a power cut in the moment that one pod is deleted and another created', () => {
  const directoryOf = ({ metadata }: any) => join(rig.disk, 'var/lib/kubelet/pods', metadata.uid);
  let stuck: any;
  let deleted: any;
  let created: any;

  beforeAll(async () => {
    const { admin } = rig.cluster;
    stuck = await admin.create(rig.pod({ name: 'stuck' }, { container: { image: 'absent' } }));
    deleted = await rig.podReady(await admin.create(rig.pod({ name: 'deleted' })));
    await shop.untilOnDisk();
    await admin.request('/api/v1/namespaces/default/pods/deleted?gracePeriodSeconds=0', { method: 'DELETE' });
    created = await admin.create(rig.pod({ name: 'created' }, { automountServiceAccountToken: false }));
    await eventually(() => existsSync(directoryOf(created)), { interval: 2 });
    await rig.powerOff();
    await rig.cutLink();
    await shop.boot('10.244.8.0/24');
  }, 300_000);

  test('the other pods and the new one run, and the deleted one does not', async () => {
    expect(shop.answers()[0]).toBe(stockPage);
    await eventually(() => rig.containerOf(created), patiently);
    await expect(rig.containerOf(deleted)).rejects.toThrow('no running container');
  });

  test("kubelet's directories tell a pod that has run from one that never started", () => {
    expect(readdirSync(directoryOf(created))).toContain('containers');
    expect(readdirSync(directoryOf(stuck))).toContain('plugins');
    expect(readdirSync(directoryOf(stuck))).not.toContain('containers');
  });

  test('with the hub down too, the commands show what the runtime and the disk know, and risk nothing', async () => {
    await shop.hub!.stop();
    const { rows, stderr } = await outpost(rig, 'pods -n default');
    expect(stderr).toContain('The hub does not answer');
    expect(rows.find(([name]) => name === 'stuck')![1]).toBe('0/1');
    expect(rows.find(([name]) => name === 'stock')!.join(' ')).toMatch(/^stock \?\/1 Running .* 10\.244\.8\.\d+$/);
    expect((await outpost(rig, 'logs till')).stdout).toContain(stockPage);
    expect((await outpost(rig, 'events')).stdout).toMatch(/Started +Pod\/\w+ +queued/);
    expect(await outpost(rig, 'restart stock')).toMatchObject({ code: 1, stderr: expect.stringContaining('--force') });
  });
});
