import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  addNode,
  durationAnnotation,
  edgeLabel,
  installController,
  poolLabel,
  setReady,
  startController,
} from '../../support/controller.ts';
import { type ControlPlane, eventually, pod, startCluster, unique } from '../../support/index.ts';
import { embedController } from './embedded.ts';

const RELEASE = 'outpost/release-dead-after';
/** In place of the usual five minutes. */
const USUAL = 1;
/** For a pod that is to outlast the test, even once released. */
const PATIENT = 600;

let cluster: ControlPlane;
let kubeconfig: string;
let replicas: Awaited<ReturnType<typeof startController>>[] = [];

beforeAll(async () => {
  cluster = await startCluster({
    controllers: ['node-lifecycle-controller', 'taint-eviction-controller'],
    // The tests say when a node is silent.
    controllerFlags: {
      'node-monitor-period': '300ms',
      'node-monitor-grace-period': '1h',
      'node-eviction-rate': 100,
      'unhealthy-zone-threshold': 1,
    },
  });
  // Without the manifest for sites.
  kubeconfig = await installController(cluster);
  replicas = await Promise.all([startController({ kubeconfig }), startController({ kubeconfig })]);
});
afterAll(async () => {
  await Promise.all(replicas.map(({ daemon }) => daemon.stop()));
  await cluster?.stop();
});

const annotate = (name: string, annotations: object) =>
  cluster.admin.patch(`/api/v1/nodes/${name}`, { metadata: { annotations } });
const miss = (witness: string, names: string) => annotate(witness, { 'outpost/missed-peers': names });
const events = (name: string) =>
  cluster.admin.list(`/api/v1/events?fieldSelector=involvedObject.name=${name},type=Warning`);
const isEvicted = async (object: object) => (await cluster.admin.get(object)).metadata.deletionTimestamp !== undefined;
const tolerates = (object: object, seconds: number) =>
  eventually(async () => {
    const now = await cluster.admin.get(object);
    expect(now.spec.tolerations.map((toleration: any) => toleration.tolerationSeconds)).toEqual([seconds, seconds]);
    return now;
  });

async function join(pool: string, annotations = {}) {
  const name = unique('node');
  await addNode(cluster, { name, labels: { ...edgeLabel, [poolLabel]: pool }, annotations });
  return name;
}

/** A pool with one node that asks for release, and a pod on that node which the controller has extended. */
async function site({ peers = 1, after = '1s', seconds = PATIENT } = {}) {
  const pool = unique('shop');
  const others = await Promise.all(Array.from({ length: peers }, () => join(pool)));
  const lost = await join(pool, { [durationAnnotation]: '1h', [RELEASE]: after });
  const tolerations = ['not-ready', 'unreachable'].map((key) => ({
    key: `node.kubernetes.io/${key}`,
    operator: 'Exists',
    effect: 'NoExecute',
    tolerationSeconds: seconds,
  }));
  const its = await cluster.admin.create(
    pod({ namespace: 'default', name: unique('pod') }, { nodeName: lost, tolerations }),
  );
  await tolerates(its, 3600);
  return { pool, lost, others, pod: its };
}

async function die({ lost, others }: Awaited<ReturnType<typeof site>>) {
  await setReady(cluster, lost, false);
  for (const other of others) await miss(other, `elsewhere,${lost}`);
}

const isReleased = async (name: string) => (await events(name)).some(({ reason }) => reason === 'AutonomyReleased');

/** Resolves once a node that died after everything so far, and asks for a longer wait, has been released. */
async function outwait() {
  const sentinel = await site({ after: '2s' });
  await die(sentinel);
  await eventually(() => isReleased(sentinel.lost));
}

test.concurrent('the pods of a node that all its peers miss are evicted, with one Event', async () => {
  const shop = await site({ peers: 2, seconds: USUAL });
  await die(shop);
  await eventually(() => isEvicted(shop.pod));
  expect(await events(shop.lost)).toMatchObject([
    { reason: 'AutonomyReleased', message: expect.stringContaining(shop.others.sort().join(', ')) },
  ]);
  for (const { metric } of replicas) expect(await metric('releases_total')).toBeGreaterThan(0);
});

test.concurrent('a node that may be alive keeps its autonomy', async () => {
  const [ready, offline, heard, joined] = await Promise.all([site(), site(), site({ peers: 2 }), site()]);
  await miss(ready.others[0], ready.lost);

  await setReady(cluster, offline.others[0], false);
  await die(offline);

  await setReady(cluster, heard.lost, false);
  await miss(heard.others[0], heard.lost);

  for (const name of [joined.lost, ...joined.others]) await setReady(cluster, name, false);
  await join(joined.pool, { 'outpost/missed-peers': joined.lost });

  await outwait();
  for (const { lost, pod } of [ready, offline, heard, joined]) {
    expect(await events(lost)).toEqual([]);
    await tolerates(pod, 3600);
  }
  await miss(heard.others[1], heard.lost);
  await eventually(() => isReleased(heard.lost));
});

test.concurrent('a replica that starts later keeps the decision, and autonomy returns with the node', async () => {
  const shop = await site();
  await die(shop);
  const released = await tolerates(shop.pod, PATIENT);
  const late = await startController({ kubeconfig });
  try {
    await outwait();
    expect(await cluster.admin.get(shop.pod)).toEqual(released);
    expect(late.daemon.logs()).toMatch(new RegExp(`will not release it.*${shop.lost}`));
    await setReady(cluster, shop.lost, true);
    const restored = await tolerates(shop.pod, 3600);
    expect(Object.keys(restored.metadata.annotations)).not.toContain('outpost/released-in-outage');
  } finally {
    await late.daemon.stop();
  }
});

test.concurrent('a malformed duration gives one Event and releases nothing', async () => {
  const shop = await site({ after: '5 minutes' });
  await die(shop);
  await outwait();
  expect(await events(shop.lost)).toMatchObject([
    { reason: 'MalformedReleaseDeadAfter', message: expect.stringContaining('"5 minutes"') },
  ]);
});

test('a replica that has stopped hearing of Nodes asks the server before it releases one', async () => {
  const shop = await site({ after: '1h' });
  const stalling = await embedController(kubeconfig);
  try {
    await die(shop);
    await stalling.sees(cluster);
    stalling.advance(3_600_000);
    stalling.beforeNextList(async () => {
      stalling.stall();
      await setReady(cluster, shop.lost, true);
    });
    // Any change in the pool makes it look at its clock.
    await miss(shop.others[0], shop.lost);
    await eventually(() => stalling.nodeLists.filter((url) => url.includes(shop.pool)).length > 1);
    expect(await events(shop.lost)).toEqual([]);
  } finally {
    stalling.stop();
  }
});
