import assert from 'node:assert/strict';
import { dirname } from 'node:path';
import { clusterDns, deployCoreDns } from '../../support/node/coredns.ts';
import {
  binary,
  deployKubeProxy,
  eventually,
  outpostCommand,
  type Rig,
  service,
  startRig,
} from '../../support/node/index.ts';
import { startKubeletUnit } from '../install/kubeadm-node.ts';

export const patiently = { timeout: 180_000, interval: 500 };

/** A working node as an operator finds it: kubelet under systemd, kube-proxy, CoreDNS and a web server, and no hub. */
export class Site {
  constructor(
    readonly rig: Rig,
    readonly pods: { kubeProxy: any; dns: any; web: any; visitor: any },
  ) {}

  /** Runs a command line on the node, as root with the cluster's admin kubeconfig. */
  async type(line: string) {
    const { cluster, serverUrl } = this.rig;
    const path = `/usr/local/bin:${dirname(await binary('kubectl'))}:$PATH`;
    return this.rig.sh(`export PATH=${path} KUBECONFIG=${cluster.kubeconfig(undefined, serverUrl)}; ${line}`);
  }

  /** Types each command that a fix has in backquotes. */
  async follow(fix: string) {
    const commands = Array.from(fix.matchAll(/`([^`]+)`/g), ([, command]) => command);
    assert.notDeepEqual(commands, [], `nothing to type in: ${fix}`);
    for (const command of commands) await this.type(command);
  }

  /** Each finding has its `line`: level, check and message. */
  async doctor(): Promise<{ line: string; level: string; check: string; fix: string }[]> {
    const { stdout, stderr, code } = await this.rig.attempt([...outpostCommand, 'doctor', '-o', 'json']);
    assert.equal(stderr, '');
    const findings: any[] = JSON.parse(stdout);
    assert.equal(code, Number(findings.some(({ level }) => level === 'fail')));
    return findings.map((finding) => ({ ...finding, line: `${finding.level} ${finding.check} ${finding.message}` }));
  }

  /** Waits until doctor's failures, and its warnings about clients, are these and no others. Returns them. */
  verdict(expected: RegExp[]) {
    return eventually(async () => {
      const findings = await this.doctor();
      const problems = findings.filter(
        ({ level, check }) => level === 'fail' || (level === 'warn' && check === 'clients'),
      );
      const shown = `expected ${expected.join(', ')}, but doctor says:\n${findings.map(({ line }) => line).join('\n')}`;
      assert(
        expected.every((pattern) => problems.some(({ line }) => pattern.test(line))),
        shown,
      );
      assert(
        problems.every(({ line }) => expected.some((pattern) => pattern.test(line))),
        shown,
      );
      return problems;
    }, patiently);
  }

  /** Whether the script succeeds in the pod now. Not if the pod does not run. */
  succeeds(pod: any, script: string) {
    return this.rig.inPod(pod, script).then(
      () => true,
      () => false,
    );
  }

  /** Whether one pod reaches another by the name of its Service, which takes kubelet, the network, kube-proxy and DNS. */
  works() {
    return this.succeeds(
      this.pods.visitor,
      'curl -sf --max-time 2 http://web.default.svc.cluster.local | grep -x open',
    );
  }

  async cutLink() {
    await this.rig.cutLink();
    // By the time that the hub has given up on the link, all that came before is on disk.
    await eventually(async () => !JSON.parse(await this.type('outpost status -o json')).link.online, patiently);
  }

  /** A power cut, and a boot with no uplink and other pod addresses. */
  async rebootOffline() {
    await this.cutLink();
    await this.rig.powerOff();
    await this.rig.boot('10.244.7.0/24');
    await this.rig.startSystemd();
  }
}

/** `adapt` changes kube-proxy's pod before it is made. */
export async function openSite(adapt?: (pod: any, rig: Rig) => unknown) {
  const rig = await startRig({
    kubeletConfig: { ...clusterDns, nodeLeaseDurationSeconds: 4, syncFrequency: '2s' },
    controllers: ['endpointslice-controller', 'deployment-controller', 'replicaset-controller'],
  });
  const { cluster } = rig;
  await rig.write('/usr/local/bin/outpost', `#!/bin/sh\nexec ${outpostCommand.join(' ')} "$@"\n`, '755');
  await cluster.applyShippedRbac();
  await cluster.serviceAccount('default', 'default');
  let kubeProxy = await deployKubeProxy(rig);
  if (adapt) {
    const { apiVersion, kind, metadata, spec } = kubeProxy;
    await cluster.kubectl(['delete', 'pod', '-n', metadata.namespace, metadata.name, '--force']);
    const pod = { apiVersion, kind, metadata: { namespace: metadata.namespace, name: metadata.name }, spec };
    await adapt(pod, rig);
    kubeProxy = await cluster.admin.create(pod);
  }
  const dns = await deployCoreDns(rig);
  const script = 'echo open >/tmp/index.html; exec httpd -f -p 8080 -h /tmp';
  const [web, visitor] = await cluster.admin.createAll([
    rig.pod({ name: 'web', labels: { app: 'web' } }, { script }),
    rig.pod({ name: 'visitor' }),
    service({ namespace: 'default', name: 'web' }),
  ]);
  await startKubeletUnit(rig);
  const site = new Site(rig, { kubeProxy, dns, web, visitor });
  await eventually(() => site.works(), patiently);
  return site;
}
