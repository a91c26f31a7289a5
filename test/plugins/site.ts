import { deepEqual } from 'node:assert';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { loadAll } from 'js-yaml';
import type { Flags } from '../support/daemon.ts';
import { outpostCommand } from '../support/hub.ts';
import { eventually, image, type Rig, startRigs } from '../support/node/index.ts';
import { cniPlugins, containerdSocket } from '../support/node/node-files.ts';

/** No route of the rig leads there, so only the plugin under test can carry pods' traffic. */
export const podRange = '10.246.0.0/16';
export const patiently = { timeout: 240_000, interval: 1000 };

export interface Plugin {
  /** The path of its published manifest. */
  manifest: string;
  /** Host directories with its programs, by the name of the directory in / where its containers find them. */
  programs: Record<string, string>;
  /** What each container of its DaemonSet runs, in place of its image. Other containers are left out. */
  scripts: Record<string, string>;
  env?: Record<string, string>;
  hubFlags?: Flags;
}

const roles = ['web', 'friend', 'stranger'] as const;

/** Two real nodes whose hubs are peers, with a real network plugin. Each has a web server and two clients. */
export class PluginSite {
  private daemonSet: any;
  private readonly hubs = new Map<Rig, Awaited<ReturnType<Rig['startHub']>>>();

  constructor(
    readonly rigs: Rig[],
    private readonly plugin: Plugin,
  ) {}

  get admin() {
    return this.rigs[0].cluster.admin;
  }

  /** The first node's pods start before its hub is told of the plugin, and the second node's after. */
  static async open(plugin: Plugin) {
    const site = new PluginSite(await startRigs(['edge-1', 'edge-2']), plugin);
    const [first, second] = site.rigs;
    await site.applyManifest();
    await Promise.all([site.join(first, {}), site.join(second, plugin.hubFlags)]);
    for (const rig of site.rigs) for (const role of roles) await site.admin.create(site.pod(rig, role));
    for (const rig of site.rigs) for (const role of roles) await site.ready(rig, site.pod(rig, role));
    if (plugin.hubFlags) {
      await site.hubs.get(first)!.stop();
      await site.startHub(first);
      await site.restartAgent(first);
    }
    return site;
  }

  pod(rig: Rig, role: string, annotations?: object) {
    const script = role === 'web' ? 'echo served >/tmp/index.html; exec httpd -f -p 8080 -h /tmp' : undefined;
    return rig.pod({ name: `${role}-${rig.nodeName}`, labels: { role }, annotations } as any, { script });
  }

  ready(rig: Rig, pod: any) {
    return eventually(() => rig.podReady(pod), patiently);
  }

  /** As the pod itself has it. */
  async addressOf(rig: Rig, role: string) {
    return /inet ([\d.]+)/.exec(await rig.inPod(this.pod(rig, role), 'ip -4 -o address show eth0'))![1];
  }

  /** By the pod's name. Waits until they all run. */
  addresses() {
    return eventually(async () => {
      const all: Record<string, string> = {};
      for (const rig of this.rigs)
        for (const role of roles) all[`${role}-${rig.nodeName}`] = await this.addressOf(rig, role);
      return all;
    }, patiently);
  }

  /** Waits until the clients with these roles, on both nodes, reach both web servers, and the other clients neither. */
  async untilAdmitted(admitted: string[]) {
    const calls = this.rigs.flatMap((from) =>
      this.rigs.flatMap((to) => ['friend', 'stranger'].map((role) => ({ from, to, role }))),
    );
    const call = async ({ from, to, role }: (typeof calls)[0]) => {
      const url = `http://${await this.addressOf(to, 'web')}:8080`;
      return (await from.inPod(this.pod(from, role), `curl -s -m 3 ${url} || echo blocked`)).trim();
    };
    const named = (outcomes: string[]) =>
      calls.map(({ from, to, role }, i) => `${role} on ${from.nodeName} to ${to.nodeName}: ${outcomes[i]}`);
    const expected = named(calls.map(({ role }) => (admitted.includes(role) ? 'served' : 'blocked')));
    await eventually(async () => deepEqual(named(await Promise.all(calls.map(call))), expected), patiently);
  }

  /** Waits until the cluster has each pod at its true address. */
  async untilPodsAgree() {
    await eventually(async () => {
      const pods = await this.admin.list('/api/v1/namespaces/default/pods');
      const reported = Object.fromEntries(pods.map(({ metadata, status }) => [metadata.name, status.podIP]));
      deepEqual(reported, await this.addresses());
    }, patiently);
  }

  /** Waits until each hub's disk has the pods as the cluster has them, which is what a reboot starts from. */
  async untilStored() {
    const stored = async (rig: Rig) => {
      const text = await rig.run([...outpostCommand, 'cache', 'get', 'pods', '--all-namespaces', '--output=json']);
      const pods = await this.admin.list(`/api/v1/pods?fieldSelector=spec.nodeName=${rig.nodeName}`);
      return pods.every(({ metadata }) => text.includes(`"${metadata.resourceVersion}"`));
    };
    for (const rig of this.rigs) await eventually(() => stored(rig), patiently);
  }

  /** Waits until doctor expects each node's pods to start offline. */
  async untilDoctorPasses() {
    const failures = async (rig: Rig) => {
      const findings = JSON.parse((await rig.attempt([...outpostCommand, 'doctor', '-o', 'json'])).stdout);
      return findings.filter(({ check, level }: any) => check === 'reboot' && level === 'fail');
    };
    for (const rig of this.rigs) await eventually(async () => deepEqual(await failures(rig), []), { interval: 3000 });
  }

  async reboot(rigs: Rig[]) {
    await Promise.all(rigs.map((rig) => rig.powerOff()));
    await Promise.all(rigs.map((rig) => this.boot(rig)));
  }

  /** The first node holds the cluster, so it goes last. */
  async stop() {
    await this.rigs[1].powerOff();
    await this.rigs[0].stop();
  }

  private async applyManifest() {
    const { cluster } = this.rigs[0];
    const text = readFileSync(this.plugin.manifest, 'utf8').replaceAll('10.244.0.0/16', podRange);
    const objects = (loadAll(text) as any[]).filter(Boolean);
    this.daemonSet = objects.find(({ kind }) => kind === 'DaemonSet');
    const items = objects.filter(({ kind }) => !['DaemonSet', 'Deployment'].includes(kind));
    await cluster.kubectl(['create', '-f', '-'], JSON.stringify({ apiVersion: 'v1', kind: 'List', items }));
    await cluster.applyShippedRbac();
    await cluster.serviceAccount('default', 'default');
  }

  /** Takes the rig's own pod network off the node, and has containerd look where plugins install themselves. */
  private async join(rig: Rig, hubFlags?: Flags) {
    await rig.sh(`rm /etc/cni/net.d/*; mkdir -p /opt/cni/bin; cp ${cniPlugins}/* /opt/cni/bin
      sed -i 's|${cniPlugins}|/opt/cni/bin|' /etc/containerd/config.toml`);
    await rig.powerOff();
    const spec = { podCIDR: podRange.replace('0.0/16', `${rig.index + 1}.0/24`) };
    await this.boot(rig, hubFlags ?? {});
    await eventually(() => this.admin.patch(`/api/v1/nodes/${rig.nodeName}`, { spec }));
    await this.startAgent(rig);
  }

  private async boot(rig: Rig, hubFlags?: Flags) {
    await rig.powerOn();
    await rig.spawn(['containerd']).until(() => rig.run(['test', '-S', containerdSocket]), 50);
    await this.startHub(rig, hubFlags);
    await rig.startKubelet();
  }

  private async startHub(rig: Rig, flags = this.plugin.hubFlags) {
    const peers = this.rigs.map(({ address }) => `${address}:10269`).join();
    this.hubs.set(rig, await rig.startHub({ 'site-peers': peers, ...flags }));
  }

  private async restartAgent(rig: Rig) {
    const agent = this.agent(rig);
    const path = `/api/v1/namespaces/${agent.metadata.namespace}/pods/${agent.metadata.name}`;
    await this.admin.json(path, { method: 'DELETE' });
    await eventually(async () => (await this.admin.request(path)).status === 404, patiently);
    await this.startAgent(rig);
  }

  private async startAgent(rig: Rig) {
    await this.ready(rig, await this.admin.create(this.agent(rig)));
  }

  /** The DaemonSet's pod for this node, on the busybox image. */
  agent({ nodeName }: Rig) {
    const { programs, scripts, env: more = {} } = this.plugin;
    const { metadata, spec } = this.daemonSet.spec.template;
    // Debian's iptables is a link that leads through /etc/alternatives.
    const added = Object.entries({ usr: '/usr', 'etc/alternatives': '/etc/alternatives', ...programs }).map(
      ([mountPath, path], i) => ({ name: `added-${i}`, mountPath: join('/', mountPath), path }),
    );
    const kept = spec.volumes.filter(({ hostPath }: any) => !/^\/(sys|proc|lib)\b/.test(hostPath?.path ?? ''));
    const adapt = (containers: any[]) =>
      containers
        .filter(({ name }) => name in scripts)
        .map(({ name, env = [], ports, securityContext, volumeMounts, readinessProbe }) => ({
          name,
          image,
          imagePullPolicy: 'Never',
          command: ['sh', '-ec', scripts[name]],
          env: [
            ...env.filter((it: any) => !(it.name in more)),
            ...Object.entries(more).map(([name, value]) => ({ name, value })),
          ],
          ports,
          securityContext,
          readinessProbe: readinessProbe && { ...readinessProbe, periodSeconds: 3 },
          volumeMounts: [
            ...volumeMounts.filter((mount: any) => kept.some((volume: any) => volume.name === mount.name)),
            ...added.map(({ name, mountPath }) => ({ name, mountPath, readOnly: true })),
          ],
        }));
    return {
      apiVersion: 'v1',
      kind: 'Pod',
      metadata: { ...metadata, namespace: this.daemonSet.metadata.namespace, name: `agent-${nodeName}` },
      spec: {
        ...spec,
        nodeName,
        terminationGracePeriodSeconds: 1,
        volumes: [...kept, ...added.map(({ name, path }) => ({ name, hostPath: { path } }))],
        initContainers: adapt(spec.initContainers),
        containers: adapt(spec.containers),
      },
    };
  }
}
