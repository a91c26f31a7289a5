import { setTimeout as sleep } from 'node:timers/promises';
import { eventually, times } from '../../support/index.ts';
import { cpuMs, measure, median, percentile, rssMb } from '../measure.ts';
import { type Contender, Hub, nodeName, type Variant } from './contenders.ts';
import { leasePath, namespace, type Scene } from './scene.ts';
import { type Answer, ask, checkEquivalent, flood, open, type Question, repeat } from './traffic.ts';

export interface Metric {
  title: string;
  unit: string;
  /** The target: so many times better than Yurthub. */
  factor?: number;
  atMost?: number;
  moreIsBetter?: boolean;
  /** The proxies are compared by what they add to the direct figure of the same round. */
  overDirect?: boolean;
}

export type Sample = Record<string, number>;

export interface Workload {
  metrics: Record<string, Metric>;
  /** It has nothing to ask of the API server itself. */
  hubsOnly?: boolean;
  /** One sample, whatever the variants and rounds. */
  once?: boolean;
  /** Sets the scene, and returns the function that takes one sample. */
  prepare(scene: Scene, variants: Variant[]): Promise<(contender: Contender, variant: Variant) => Promise<Sample>>;
}

/** QUICK=1 cuts the large sizes and the repetitions to a fifth. */
const scaled = (count: number) => Math.ceil(count / (process.env.QUICK ? 5 : 1));
const SMALL = 110;
const LARGE = scaled(5000);

const kubelet = (path: string): Question => ({ agent: 'kubelet/v1.34.3', path });
const kubeProxy = (path: string): Question => ({ agent: 'kube-proxy/v1.34.3', path });
const listOf = ({ agent, path }: Question) => ({ agent, path: `${path}&limit=500&resourceVersion=0` });
const watchOf = ({ agent, path }: Question, version: string) => ({
  agent,
  path: `${path}&watch=true&allowWatchBookmarks=true&timeoutSeconds=300&resourceVersion=${version}`,
});

const proxied = 'labelSelector=!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name';
const pods = kubelet(`/api/v1/pods?fieldSelector=spec.nodeName%3D${nodeName}`);
const nodes = kubelet(`/api/v1/nodes?fieldSelector=metadata.name%3D${nodeName}`);
const services = kubeProxy(`/api/v1/services?fieldSelector=spec.clusterIP!%3DNone&${proxied}`);
const slices = kubeProxy(`/apis/discovery.k8s.io/v1/endpointslices?${proxied}`);

/** For each of `count` operations: the contender's CPU ms and KB written, with all that it does afterwards. */
async function cost(contender: Contender, count: number, work: () => Promise<unknown>) {
  const [cpu, disk] = [cpuMs(contender.pid), contender.diskBytes()];
  await work();
  await contender.settle();
  return { cpu: (cpuMs(contender.pid) - cpu) / count, disk: Math.max(0, contender.diskBytes() - disk) / count / 1000 };
}

async function check(scene: Scene, from: Contender, variant: Variant, question: Question, answer: Answer) {
  const original = await ask(scene.direct, variant, question);
  checkEquivalent(from, variant, await answer.objects(), await original.objects());
}

/** One request at a time. */
async function lists(scene: Scene, variants: Variant[], questions: Question[], repeats: number) {
  // With resourceVersion=0 a shared cache may answer while it is still catching up with the scene.
  for (const variant of variants) {
    for (const question of questions.map(listOf)) {
      for (const hub of scene.hubs) {
        await eventually(async () => check(scene, hub, variant, question, await ask(hub, variant, question)));
      }
    }
  }
  await scene.settle();
  return async (contender: Contender, variant: Variant) => {
    const walls: number[] = [];
    let answers: Answer[] = [];
    const spent = await cost(contender, repeats, async () => {
      while (walls.length < repeats) {
        const start = performance.now();
        answers = [];
        for (const question of questions) answers.push(await ask(contender, variant, listOf(question)));
        walls.push(performance.now() - start);
      }
    });
    for (const [i, question] of questions.entries())
      await check(scene, contender, variant, listOf(question), answers[i]);
    return { ...spent, wall: median(walls) };
  };
}

function podList(count: number, repeats: number): Workload {
  return {
    metrics: {
      cpu: { title: `list of ${count} pods, CPU`, unit: 'ms', factor: 5 },
      wall: { title: `list of ${count} pods, time added to the last byte`, unit: 'ms', factor: 3, overDirect: true },
      disk: { title: `relist of ${count} pods, written to disk`, unit: 'KB', factor: 5 },
    },
    async prepare(scene, variants) {
      await scene.atLeast({ pods: count });
      return lists(scene, variants, [pods], repeats);
    },
  };
}

/** `readers` watches through the contender, and a direct one that tells when each event left the server. */
async function watches(
  scene: Scene,
  resource: 'pods' | 'endpointslices',
  readers: number,
  count: number,
  rate: number,
) {
  const question = resource === 'pods' ? pods : slices;
  const churn = await scene.churner(resource, SMALL);
  return async function take(contender: Contender, variant: Variant, attempt = 1): Promise<Sample> {
    const { resourceVersion } = await (await ask(contender, variant, listOf(question))).list();
    const watching = [scene.direct, ...times(readers, () => contender)];
    const answers = await Promise.all(watching.map((to) => open(to, variant, watchOf(question, resourceVersion))));
    await contender.settle();
    let churned = { last: '', rate: 0 };
    let whole = true;
    const spent = await cost(contender, count, async () => {
      churned = await churn(count, rate);
      for (const answer of answers) whole &&= await answer.reaches(churned.last);
    });
    const [original, ...seen] = whole ? await Promise.all(answers.map((answer) => answer.events(churned.last))) : [];
    for (const answer of answers) answer.response.destroy();
    if (!whole) {
      if (attempt === 5) throw new Error(`watches keep ending early in ${contender.name}'s turn`);
      console.error(`A watch ended early in ${contender.name}'s turn, which is taken again.`);
      return take(contender, variant, attempt + 1);
    }
    const objects = (events: typeof original) => events.map((event) => event.object);
    for (const events of seen) checkEquivalent(contender, variant, objects(events), objects(original));
    return {
      ...spent,
      rate: churned.rate,
      delay: percentile(
        seen[0].map(({ time }, i) => time - original[i].time),
        0.99,
      ),
    };
  };
}

/** Four at a time, under an agent that neither caches. Yurthub would answer kubelet's own lease without the server. */
function small(title: string, method: 'GET' | 'PUT'): Workload {
  const question = { agent: 'bench', path: leasePath };
  // Not fewer in a quick run: V8 is still compiling during the first thousands.
  const count = 2000;
  return {
    metrics: { cpu: { title: `${title}, CPU`, unit: 'ms', factor: 2 } },
    prepare: async (scene) => async (contender, variant) => {
      const read = async () => (await ask(scene.direct, variant, question)).bytes;
      let body = await read();
      // Yurthub's heartbeat renews this lease too.
      const send = (): Promise<Answer> =>
        ask(contender, variant, question, method === 'PUT' ? { method, body } : undefined).catch(async (error) => {
          if (error.status !== 409) throw error;
          body = await read();
          return send();
        });
      const spent = await cost(contender, count, () => repeat((done) => done < count, send));
      await eventually(async () => check(scene, contender, variant, question, await send()), { timeout: 2000 });
      return spent;
    },
  };
}

/** Has the proxies read these, and kills the API server. Resolves to a check against its last answers. */
async function goOffline(scene: Scene, variants: Variant[], questions: Question[]) {
  const originals = new Map<string, Answer>();
  for (const variant of variants) {
    for (const question of questions) {
      for (const hub of scene.hubs) await ask(hub, variant, question);
      originals.set(variant.encoding + question.path, await ask(scene.direct, variant, question));
    }
    await scene.settle();
  }
  await scene.setOnline(false);
  return async (from: Contender, variant: Variant, question: Question) => {
    const original = await originals.get(variant.encoding + question.path)!.objects();
    checkEquivalent(from, variant, await (await ask(from, variant, question)).objects(), original);
  };
}

const offline: Workload = {
  metrics: {
    list: { title: `offline list of ${SMALL} pods`, unit: '/s', factor: 5, moreIsBetter: true },
    listCpu: { title: `offline list of ${SMALL} pods, CPU`, unit: 'ms' },
    get: { title: 'offline get of a pod', unit: '/s', factor: 5, moreIsBetter: true },
    getCpu: { title: 'offline get of a pod, CPU', unit: 'ms' },
  },
  hubsOnly: true,
  async prepare(scene, variants) {
    await scene.atLeast({ pods: SMALL });
    const questions = { list: listOf(pods), get: kubelet(`/api/v1/namespaces/${namespace}/pods/app-0`) };
    await scene.run('app-0');
    const checkOffline = await goOffline(scene, variants, Object.values(questions));
    return async (contender, variant) => {
      const sample: Sample = {};
      for (const [name, question] of Object.entries(questions)) {
        await checkOffline(contender, variant, question);
        let count = 0;
        const { wall, cpu } = await measure(async () => {
          count = await flood(contender, variant, question, 1000);
        }, contender.pid);
        Object.assign(sample, { [name]: (count * 1000) / wall, [`${name}Cpu`]: cpu / count });
      }
      return sample;
    };
  },
};

const start: Workload = {
  metrics: { wall: { title: `start to first offline answer, ${2 * LARGE} objects`, unit: 'ms', factor: 2 } },
  hubsOnly: true,
  async prepare(scene, variants) {
    await scene.atLeast({ pods: LARGE, services: LARGE });
    const checkOffline = await goOffline(scene, variants, [nodes, pods, services].map(listOf));
    return async (hub, variant) => {
      if (!(hub instanceof Hub)) throw new Error('only a proxy can be started');
      await hub.stop();
      const begun = performance.now();
      hub.daemon.start();
      await hub.daemon.until(() => ask(hub, variant, listOf(nodes)), 10);
      const wall = performance.now() - begun;
      await checkOffline(hub, variant, listOf(pods));
      await hub.settle();
      return { wall };
    };
  },
};

/** In the order in which they run, since the scene only grows. */
export const workloads: Record<string, Workload> = {
  idle: {
    metrics: { rss: { title: `idle RSS, watching ${SMALL} pods`, unit: 'MB', atMost: 75 } },
    hubsOnly: true,
    once: true,
    async prepare(scene) {
      await scene.atLeast({ pods: SMALL });
      return async (hub) => {
        const variant: Variant = { encoding: 'protobuf', port: 'plain' };
        const { resourceVersion } = await (await ask(hub, variant, listOf(pods))).list();
        const watch = await open(hub, variant, watchOf(pods, resourceVersion));
        await sleep(scaled(15_000));
        const rss = rssMb(hub.pid);
        watch.response.destroy();
        return { rss };
      };
    },
  },
  pods: podList(SMALL, scaled(30)),
  get: small('small uncached GET', 'GET'),
  lease: small('lease PUT', 'PUT'),
  events: {
    metrics: {
      cpu: { title: 'watch event, CPU', unit: 'ms', factor: 3 },
      delay: { title: 'watch event, added p99 delay at 500/s', unit: 'ms', factor: 2 },
      rate: { title: 'watch event, rate reached', unit: '/s', moreIsBetter: true },
      disk: { title: 'watch event, written to disk', unit: 'KB', factor: 2 },
    },
    async prepare(scene) {
      await scene.atLeast({ pods: SMALL });
      return watches(scene, 'pods', 1, scaled(1500), 500);
    },
  },
  readers: {
    metrics: { cpu: { title: 'one event to 100 readers, CPU', unit: 'ms', factor: 2 } },
    async prepare(scene) {
      await scene.atLeast({ services: SMALL, endpointslices: SMALL });
      return watches(scene, 'endpointslices', 100, 100, 50);
    },
  },
  offline,
  'many-pods': podList(LARGE, 2),
  start,
  services: {
    metrics: { cpu: { title: `lists of ${LARGE} Services and EndpointSlices, CPU`, unit: 'ms', factor: 5 } },
    async prepare(scene, variants) {
      await scene.atLeast({ services: LARGE, endpointslices: LARGE });
      return lists(scene, variants, [services, slices], 3);
    },
  },
  peak: {
    metrics: { rss: { title: 'peak RSS over the run', unit: 'MB', factor: 2, atMost: 128 } },
    hubsOnly: true,
    once: true,
    prepare: async () => async (hub) => ({ rss: (hub as Hub).peakRssMb }),
  },
};
