import { existsSync, readdirSync, readFileSync, realpathSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { binary, findIn } from '../binaries.ts';
import { type ClusterOptions, type ControlPlane, startCluster } from '../control-plane.ts';
import { type Flags, toArguments } from '../daemon.ts';
import { eventually } from '../eventually.ts';
import type { Metadata } from '../fixtures.ts';
import { outpostCommand } from '../hub.ts';
import { Cloud } from './cloud.ts';
import { buildImage, image } from './image.ts';
import { Machine } from './machine.ts';
import { cniPlugins, containerdSocket, nodeFiles, paths, podNetwork } from './node-files.ts';

export interface RigOptions extends Omit<ClusterOptions, 'site'> {
  nodeName?: string;
  /** Fields of the KubeletConfiguration. */
  kubeletConfig?: object;
}

interface PodRef {
  metadata: Metadata;
}

const runc = ['runc', '--root=/run/containerd/runc/k8s.io'];

/** A real node and its control plane, each in a network of its own. It needs root. */
export class Rig extends Machine {
  constructor(
    cloud: Cloud,
    readonly cluster: ControlPlane,
    readonly nodeName: string,
    /** The directory of kubectl and kube-proxy. */
    private readonly programs: string,
    index: number,
  ) {
    super(cloud, index);
  }

  /** One of the 16 subnets that its neighbours route to this node. */
  podSubnet(number = 0) {
    return `10.244.${this.index * 16 + number}.0/24`;
  }

  /** The API server, as the node reaches it. */
  get serverUrl() {
    return `https://${this.cloud.address}:${this.cluster.ports[0]}`;
  }

  /** After `powerOff`: starts the machine and containerd, but neither the hub nor kubelet. */
  async boot(podSubnet?: string) {
    await this.powerOn();
    await this.startRuntime(podSubnet);
  }

  async startRuntime(podSubnet = this.podSubnet()) {
    await this.write('/etc/cni/net.d/00-pods.conflist', podNetwork(podSubnet));
    await this.spawn(['containerd']).until(() => this.run(['test', '-S', containerdSocket]), 50);
  }

  /** Starts the built hub with its defaults and kubelet's credentials. Resolves once it is ready. */
  async startHub(flags: Flags = {}) {
    const hub = this.spawn(
      [...outpostCommand, 'serve', ...toArguments({ kubeconfig: paths.kubeconfig, ...flags })],
      'hub',
    );
    await hub.until(() => this.run(['curl', '-sf', 'http://127.0.0.1:10267/v1/readyz']), 50);
    return hub;
  }

  /** As kubeadm's unit runs it: straight to the API server, unless the flags say otherwise. */
  async kubeletCommand(flags: Flags = {}) {
    const kubeadm = {
      'bootstrap-kubeconfig': paths.bootstrapKubeconfig,
      kubeconfig: paths.kubeconfig,
      config: paths.kubeletConfig,
      'hostname-override': this.nodeName,
      'node-ip': this.address,
    };
    return [await binary('kubelet'), ...toArguments({ ...kubeadm, v: 2, ...flags })];
  }

  /** Starts kubelet behind the hub, and does not wait for it. */
  async startKubelet(flags: Flags = {}) {
    const kubelet = this.spawn(
      await this.kubeletCommand({ 'bootstrap-kubeconfig': '', kubeconfig: paths.hubKubeconfig, ...flags }),
    );
    // On a busy machine kubelet 1.34 can die at its start of a data race of its own. systemd would start it again.
    void kubelet.exited.then((code) => {
      if (code === 2 && kubelet.logs().includes('fatal error: concurrent map')) kubelet.start();
    });
    return kubelet;
  }

  /**
   * The kernel remembers for two minutes where a call that got no answer was sent, such as to a pod's address from before
   * a reboot. A later call that draws the same source port goes there too, whatever kube-proxy says by then.
   */
  async forgetUnansweredCalls() {
    const { stderr } = await this.attempt(['conntrack', '--delete', '--proto=tcp', '--state=SYN_SENT']);
    // It exits with 1 where there was none.
    if (!stderr.includes('deleted')) throw new Error(`conntrack failed: ${stderr}`);
  }

  /** The status of the Node's Ready condition, as the cluster has it. */
  async nodeReadiness() {
    return readiness(await this.cluster.admin.get(`/api/v1/nodes/${this.nodeName}`));
  }

  /**
   * A pod for this node, whose one container runs a shell script. It has busybox, kubectl, and this host's programs,
   * curl among them. `volumes` are volume sources by the name of the directory in / where each is mounted.
   */
  pod(metadata: Metadata, { script = 'exec sleep 2147483647', volumes = {}, container = {}, ...spec }: any = {}) {
    const host = (path: string) => ({ hostPath: { path } });
    const mounted = Object.entries<object>({ usr: host('/usr'), kubernetes: host(this.programs), ...volumes });
    return {
      apiVersion: 'v1',
      kind: 'Pod',
      metadata: { namespace: 'default', ...metadata },
      spec: {
        nodeName: this.nodeName,
        terminationGracePeriodSeconds: 1,
        volumes: mounted.map(([name, source]) => ({ name, ...source })),
        containers: [
          {
            name: 'main',
            image,
            imagePullPolicy: 'Never',
            command: ['sh', '-c', script],
            volumeMounts: mounted.map(([name]) => ({ name, mountPath: `/${name}`, readOnly: !(name in volumes) })),
            ...container,
          },
        ],
        ...spec,
      },
    };
  }

  /** Waits until the cluster has the pod as Ready, and returns it. */
  podReady(pod: PodRef) {
    const ready = async () => {
      const current = await this.cluster.admin.get(pod);
      if (readiness(current) === 'True') return current;
      throw new Error(`${pod.metadata.name} is not Ready: ${JSON.stringify(current.status)}`);
    };
    return eventually(ready, { timeout: 120_000 });
  }

  /** The ID of the pod's running container. This and the next three ask the machine, so they work with the link cut. */
  async containerOf(pod: PodRef) {
    return (await this.runningContainer(pod)).id;
  }

  /** When the pod's running container was created, in ms since the epoch. */
  async startOf(pod: PodRef) {
    return Date.parse((await this.runningContainer(pod)).created);
  }

  private async runningContainer({ metadata }: PodRef): Promise<{ id: string; created: string }> {
    const containers = JSON.parse(await this.run([...runc, 'list', '--format=json'])) ?? [];
    const found = containers.find(
      ({ status, annotations }: any) =>
        status === 'running' &&
        annotations['io.kubernetes.cri.container-type'] === 'container' &&
        annotations['io.kubernetes.cri.sandbox-namespace'] === metadata.namespace &&
        annotations['io.kubernetes.cri.sandbox-name'] === metadata.name,
    );
    if (!found) throw new Error(`${metadata.name} has no running container`);
    return found;
  }

  /** Runs a script that must succeed in the pod's container, with its environment. */
  async inPod(pod: PodRef, script: string) {
    return this.run([...runc, 'exec', await this.containerOf(pod), 'sh', '-ec', script]);
  }

  /** The lines that the pod's latest container has printed. */
  podLog({ metadata }: PodRef) {
    const logs = join(this.disk, 'var/log/pods');
    const latest = readdirSync(logs, { recursive: true, encoding: 'utf8' })
      .filter((path) => path.startsWith(`${metadata.namespace}_${metadata.name}_`) && path.endsWith('.log'))
      .sort((a, b) => a.localeCompare(b, 'en', { numeric: true }))
      .at(-1)!;
    // Each line starts with the time, the stream and a flag.
    return Array.from(readFileSync(join(logs, latest), 'utf8').matchAll(/^\S+ \S+ \S+ (.*)\n/gm), ([, line]) => line);
  }

  /** Stops the cluster too, so power off any other node first. */
  async stop() {
    await this.powerOff();
    await this.cluster.stop();
    await this.cloud.stop();
  }
}

function readiness(nodeOrPod: any): string | undefined {
  return nodeOrPod.status.conditions?.find(({ type }: any) => type === 'Ready')?.status;
}

function requireHost() {
  if (process.getuid!() !== 0) throw new Error('A real node needs root.');
  const programs = ['containerd', 'runc', 'busybox', 'ip', 'iptables', 'curl'];
  const missing = programs.filter((name) => !findIn(process.env.PATH, name));
  if (!existsSync(cniPlugins)) missing.push(cniPlugins);
  if (missing.length > 0) throw new Error(`A real node needs ${missing.join(', ')}. .ci/run names Debian's packages.`);
}

/** A node as `kubeadm join` leaves it, with containerd running, but neither the hub nor kubelet yet. */
export async function startRig({ nodeName = 'edge-1', ...options }: RigOptions = {}) {
  const [rig] = await startRigs([nodeName], options);
  return rig;
}

/** Such nodes in one cluster, on one LAN behind one uplink. Pods reach each other by routes, as with Flannel's host-gw. */
export async function startRigs(
  nodeNames: string[],
  { kubeletConfig, controllers = [], ...options }: Omit<RigOptions, 'nodeName'> = {},
) {
  requireHost();
  const programs = dirname(realpathSync(await binary('kube-proxy')));
  const cloud = new Cloud();
  await cloud.start();
  const cluster = await startCluster({
    ...options,
    controllers: ['root-ca-certificate-publisher-controller', ...controllers],
    site: cloud,
  });
  const archive = await buildImage();
  const rigs = nodeNames.map((name, index) => new Rig(cloud, cluster, name, programs, index));
  await Promise.all(rigs.map((rig) => provision(rig, archive, kubeletConfig)));
  if (rigs.length > 1) await routePods(rigs);
  await cluster.controllerManager!.until(() =>
    cluster.admin.get('/api/v1/namespaces/default/configmaps/kube-root-ca.crt'),
  );
  return rigs;
}

async function provision(rig: Rig, archive: string, kubeletConfig?: object) {
  const { cluster, nodeName } = rig;
  await rig.powerOn();
  const files = nodeFiles(rig.serverUrl, cluster.ca, await cluster.nodeCertificate(nodeName), kubeletConfig);
  for (const [path, content] of Object.entries(files)) await rig.write(path, content, '600');
  await rig.startRuntime();
  await rig.run(['ctr', '--namespace=k8s.io', 'images', 'import', archive]);
}

async function routePods(rigs: Rig[]) {
  for (const owner of rigs) {
    const range = owner.podSubnet().replace('/24', '/20');
    const route = `${range} via ${owner.address}`;
    await owner.cloud.ip(`route add ${route}`);
    // On the owner, an address that no pod has would otherwise follow the default route.
    for (const rig of rigs) await rig.addRoute(rig === owner ? `unreachable ${range}` : route);
  }
}
