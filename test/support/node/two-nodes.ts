import { deepEqual, equal } from 'node:assert';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { binary } from '../binaries.ts';
import { Daemon } from '../daemon.ts';
import { eventually } from '../eventually.ts';
import { endpoint, endpointSlice, service, times } from '../fixtures.ts';
import { outpostCommand } from '../hub.ts';
import { tempDir } from '../scratch.ts';
import { type Attempt, callerPod, parseAttempts } from './caller.ts';
import { clusterDns, deployCoreDns } from './coredns.ts';
import { copyKubeProxy, deployKubeProxy } from './kube-proxy.ts';
import { type Rig, startRigs } from './rig.ts';

export const patiently = { timeout: 120_000, interval: 500 };
const sitePort = 10269;
const clusterIPs = ['10.96.0.81', '10.96.0.82'];
/** How the addresses of pods in other shops begin. */
const otherShops = '10.245.';

export class SiteNode {
  /** By role. `web` is the only pod of the Service `web-NODE`, and `caller` calls the other node's. */
  readonly pods: Record<string, any> = {};
  private boots = 0;

  constructor(
    readonly rig: Rig,
    private readonly hubFlags: Record<string, string | boolean>,
  ) {}

  get name() {
    return this.rig.nodeName;
  }

  async startServices() {
    await this.rig.startHub(this.hubFlags);
    await this.rig.startKubelet();
  }

  /** From power off. Its pods get addresses that they never had. */
  async boot() {
    await this.rig.boot(this.rig.podSubnet(++this.boots));
    await this.startServices();
  }

  /** Waits until all its pods run. Returns when the last one started, in ms since the epoch. */
  async untilPodsRun() {
    const starts = [];
    for (const pod of Object.values(this.pods)) starts.push(await eventually(() => this.rig.startOf(pod), patiently));
    return Math.max(...starts);
  }

  async addressOf(role: string) {
    return (await this.rig.inPod(this.pods[role], 'hostname -i')).trim();
  }

  async hubStatus() {
    return JSON.parse(await this.rig.run(['curl', '-sSf', 'http://127.0.0.1:10267/v1/status']));
  }

  /** The EndpointSlices on the hub's disk, unfiltered, as JSON text. */
  storedSlices() {
    return this.rig.run([...outpostCommand, 'cache', 'get', 'endpointslices', '--output=json']);
  }

  /** How many DNS servers in other shops kube-proxy sends lookups to. */
  async remoteDnsServers() {
    const rules = await this.rig.run(['iptables', '-w', '-t', 'nat', '-S']);
    return rules.split('\n').filter((rule) => rule.includes('-A KUBE-SVC-') && rule.includes(`-> ${otherShops}`))
      .length;
  }

  /** Those of its caller since the last boot. */
  attempts() {
    return parseAttempts(this.rig.podLog(this.pods.caller));
  }
}

/**
 * A site of two real nodes whose hubs are peers; edge-1 leads and edge-2 follows. Each has kube-proxy, the only pod of a
 * Service, and a pod that calls the other's. CoreDNS is on edge-2, and has 300 more endpoints beyond the uplink.
 */
export class TwoNodes {
  constructor(
    readonly nodes: SiteNode[],
    private readonly remoteDns: Daemon,
  ) {}

  get cluster() {
    return this.nodes[0].rig.cluster;
  }

  cutLink() {
    return this.nodes[0].rig.cutLink();
  }

  restoreLink() {
    return this.nodes[0].rig.restoreLink();
  }

  /**
   * Cuts the power of these nodes and boots them again. Resolves once calls and lookups work on both nodes, to the
   * seconds that this took from the start of the last pod. A pod is ready no sooner than it starts.
   */
  async reboot(nodes: SiteNode[]) {
    await Promise.all(nodes.map(({ rig }) => rig.powerOff()));
    await Promise.all(nodes.map((node) => node.boot()));
    const started = Math.max(...(await Promise.all(nodes.map((node) => node.untilPodsRun()))));
    const working = await this.untilWorking(started);
    await Promise.all(this.nodes.map(({ rig }) => rig.forgetUnansweredCalls()));
    return (working - started) / 1000;
  }

  /** Waits for an unbroken run of good calls and lookups on both nodes, begun after `since`. Returns when it began. */
  async untilWorking(since = Date.now()) {
    const runStart = (node: SiteNode) => {
      const attempts = node.attempts().filter(({ at }) => at >= since);
      // The newest may simply not have finished.
      const settled = attempts.slice(0, -4);
      const run = settled.slice(settled.findLastIndex(({ outcome }) => outcome !== 'ok') + 1);
      if (run.length >= 20) return run[0].at;
      const failures = attempts.filter(({ outcome }) => outcome !== 'ok').slice(-4);
      throw new Error(`Calls or lookups on ${node.name} do not work: ${JSON.stringify(failures)}`);
    };
    return eventually(() => Math.max(...this.nodes.map(runStart)), patiently);
  }

  /** Waits until each caller has made `rounds` more calls and lookups. Returns all that failed after `since`. */
  async failuresSince(since: number, rounds: number) {
    const now = Date.now();
    const failures: (Attempt & { node: string })[] = [];
    for (const node of this.nodes) {
      const finished = () => {
        const all = node.attempts();
        const last = all.filter(({ at }) => at >= now)[2 * rounds];
        const judged = all.filter(({ at }) => at >= since && at < last?.at);
        return last !== undefined && judged.every(({ outcome }) => outcome) && judged;
      };
      const judged = await eventually(finished, patiently);
      for (const attempt of judged) if (attempt.outcome !== 'ok') failures.push({ node: node.name, ...attempt });
    }
    return failures;
  }

  /** The slices of both nodes' Services and of the site's CoreDNS, as the cluster has them. */
  private async slices() {
    const selector = encodeURIComponent('endpointslice.kubernetes.io/managed-by=endpointslice-controller.k8s.io');
    return this.cluster.admin.list(`/apis/discovery.k8s.io/v1/endpointslices?labelSelector=${selector}`);
  }

  /** Their endpoints, by the pod's name. */
  async endpoints() {
    const all = (await this.slices()).flatMap(({ endpoints }) => endpoints ?? []);
    return Object.fromEntries(
      all.map(({ targetRef, addresses, conditions }) => [
        targetRef.name,
        { address: addresses[0], ready: conditions.ready },
      ]),
    );
  }

  /** Waits until the cluster has both nodes as Ready, and every endpoint as ready at its true address. */
  async untilClusterAgrees() {
    const expected: Record<string, object> = {};
    for (const node of this.nodes) {
      for (const role of ['web', 'dns'].filter((role) => role in node.pods)) {
        expected[node.pods[role].metadata.name] = { address: await node.addressOf(role), ready: true };
      }
    }
    await eventually(async () => {
      for (const { rig } of this.nodes) equal(await rig.nodeReadiness(), 'True');
      deepEqual(await this.endpoints(), expected);
    }, patiently);
  }

  /** Waits until both hubs have stored those slices as the cluster has them. */
  async untilStored() {
    const stored = async (node: SiteNode) => {
      const text = await node.storedSlices();
      return (await this.slices()).every(({ metadata }) => text.includes(`"${metadata.resourceVersion}"`));
    };
    await Promise.all(this.nodes.map((node) => eventually(() => stored(node), patiently)));
  }

  async stop() {
    await this.remoteDns.stop();
    await this.nodes[1].rig.powerOff();
    await this.nodes[0].rig.stop();
  }
}

export async function openTwoNodes() {
  const rigs = await startRigs(['edge-1', 'edge-2'], {
    controllers: ['endpointslice-controller', 'node-lifecycle-controller'],
    controllerFlags: { 'node-monitor-grace-period': '20s', 'node-monitor-period': '2s' },
    kubeletConfig: { ...clusterDns, nodeLeaseDurationSeconds: 12 },
  });
  const [first, second] = rigs;
  const { admin } = first.cluster;
  await first.cluster.applyShippedRbac();
  const peers = { 'site-peers': rigs.map(({ address }) => `${address}:${sitePort}`).join() };
  const nodes = [
    new SiteNode(first, { ...peers, 'serve-followers': true }),
    new SiteNode(second, { ...peers, 'site-leaders': `${first.nodeName}/${first.address}:${sitePort}` }),
  ];
  await Promise.all(nodes.map((node) => node.startServices()));

  nodes[0].pods.kubeProxy = await deployKubeProxy(first);
  nodes[1].pods.kubeProxy = await copyKubeProxy(nodes[0].pods.kubeProxy, second);
  nodes[1].pods.dns = await deployCoreDns(second);
  for (const [index, { rig, name, pods }] of nodes.entries()) {
    await admin.create(service({ namespace: 'default', name: `web-${name}` }, { clusterIP: clusterIPs[index] }));
    pods.web = await admin.create(webPod(rig, `web-${name}`));
    const other = 1 - index;
    pods.caller = await admin.create(callerPod(rig, `caller-${name}`, `web-${nodes[other].name}`, clusterIPs[other]));
  }
  const site = new TwoNodes(nodes, await serveDnsInOtherShops(first));
  await Promise.all(nodes.map((node) => node.untilPodsRun()));
  await site.untilClusterAgrees();
  await site.untilWorking();
  await site.untilStored();
  return site;
}

function webPod(rig: Rig, name: string) {
  const script = `echo ${name} >/tmp/index.html; exec httpd -f -p 8080 -h /tmp`;
  const readinessProbe = { tcpSocket: { port: 8080 }, periodSeconds: 1, timeoutSeconds: 30 };
  return rig.pod({ name, labels: { app: name } }, { script, container: { readinessProbe } });
}

/** Gives kube-dns 300 more endpoints. One CoreDNS in the cloud answers for them all, so they work only over the uplink. */
async function serveDnsInOtherShops({ cloud, cluster }: Rig) {
  await cloud.ip(`route add local ${otherShops}0.0/16 dev lo`);
  const corefile = join(tempDir('dns'), 'Corefile');
  const kubeconfig = cluster.kubeconfig(undefined, `https://127.0.0.1:${cluster.ports[0]}`);
  writeFileSync(corefile, `.:53 {\n  kubernetes cluster.local {\n    kubeconfig ${kubeconfig}\n  }\n}\n`);
  const server = new Daemon([...cloud.enter, await binary('coredns'), '-conf', corefile]).start();

  const labels = { 'kubernetes.io/service-name': 'kube-dns' };
  const slice = (group: number) => ({
    ...endpointSlice(
      { namespace: 'kube-system', name: `kube-dns-shops-${group}`, labels },
      times(100, (index) => endpoint(`${otherShops}${group}.${index + 1}`, `shop-${group}-${index}`)),
    ),
    ports: [{ name: 'dns', port: 53, protocol: 'UDP' }],
  });
  await cluster.admin.createAll(times(3, slice));
  return server;
}
