// Set-ups that concern the whole node. Each gets a node of its own, doctor's verdict and a reboot with no uplink.
// ROWS=a,b+c picks them by name; b and c then share a node.
import assert from 'node:assert/strict';
import { openSite, patiently, type Site } from '../node/verdicts/site.ts';
import { configMap, eventually, paths, type Rig } from '../support/node/index.ts';
import { report } from './scenario.ts';

/** A node that works does so within 25 s of its boot, even on a machine that is ten times overloaded. */
const GIVE_UP_MS = 45_000;
const INSTALL = 'outpost install --restart-pods';

interface Row {
  /** Changes kube-proxy's pod before the node first starts. */
  kubeProxy?(pod: any, rig: Rig): unknown;
  /** From a working node without the hub. */
  arrange(site: Site): Promise<unknown>;
  /** What doctor says, where the node would not work. */
  failures?: RegExp[];
}

const install = (site: Site) => site.type(INSTALL);
const proxyVariables = [
  { name: 'HTTPS_PROXY', value: 'http://10.77.0.2:3128' },
  { name: 'NO_PROXY', value: '10.77.0.1,10.96.0.0/12' },
];
const kubeProxyFails = (why: string) => new RegExp(`^fail reboot kube-proxy .* would not work: ${why}`);

async function installWorking(site: Site, flags = '') {
  await site.type(`${INSTALL} ${flags}`);
  await site.verdict([]);
}

const rows: Record<string, Row> = {
  'never-restarted': {
    arrange: (site) => site.type('outpost install'),
    failures: [kubeProxyFails('it talks to'), /^fail reboot DNS /],
  },

  'company-proxy': { kubeProxy: (pod) => pod.spec.containers[0].env.push(...proxyVariables), arrange: install },

  // No filter sees variables that an image or a script sets.
  'hidden-proxy': {
    kubeProxy({ spec: { containers } }) {
      containers[0].command.unshift('env', ...proxyVariables.map(({ name, value }) => `${name}=${value}`));
    },
    async arrange(site) {
      site.rig.spawn(['socat', 'TCP-LISTEN:3128,fork', 'EXEC:sleep 60']);
      await install(site);
    },
    failures: [kubeProxyFails('its HTTPS_PROXY sends')],
  },

  eks: {
    async kubeProxy({ spec }, { cluster }) {
      const { data } = await cluster.admin.get('/api/v1/namespaces/kube-system/configmaps/kube-proxy');
      const name = 'kube-proxy-config';
      await cluster.admin.create(configMap({ namespace: 'kube-system', name }, { config: data['config.conf'] }));
      spec.volumes.push({ name, configMap: { name } });
      spec.containers[0].volumeMounts.push({ name, mountPath: `/var/lib/${name}` });
      spec.containers[0].command[1] = `--config=/var/lib/${name}/config`;
    },
    arrange: install,
  },

  'rule-in-an-outage': {
    async arrange(site) {
      await installWorking(site);
      await site.cutLink();
      const patch = [{ op: 'replace', path: '/data/host', value: 'db.site.example' }];
      const fieldSelector = 'metadata.namespace=shop,metadata.name=database';
      const rule = { name: 'local-database', resource: 'configmaps', agents: ['kubelet'], fieldSelector, patch };
      await site.type(`echo 'filter-rules: ${JSON.stringify([rule])}' >>/etc/outpost/outpost.yaml; outpost install`);
      const waits = /^warn filters local-database waits for the link/;
      await eventually(async () => (await site.doctor()).some(({ line }) => waits.test(line)), patiently);
    },
  },

  'renewing-plugin': {
    async arrange(site) {
      const { rig } = site;
      const { cert, key } = await rig.cluster.nodeCertificate(rig.nodeName);
      const apiVersion = 'client.authentication.k8s.io/v1';
      const status = { clientCertificateData: cert, clientKeyData: key };
      await rig.write('/etc/kubernetes/issued', { apiVersion, kind: 'ExecCredential', status }, '600');
      const renew = 'cp /etc/kubernetes/issued /var/lib/kubelet/pki/login && cat /var/lib/kubelet/pki/login';
      const exec = { apiVersion, command: 'sh', args: ['-c', renew], interactiveMode: 'Never' };
      const kubeconfig = JSON.parse(await rig.read(paths.kubeconfig));
      await rig.write(paths.kubeconfig, { ...kubeconfig, users: [{ name: 'default', user: { exec } }] }, '600');
      await install(site);
    },
  },

  'old-flags-and-a-squatter': {
    async arrange(site) {
      await installWorking(site, '-v=2');
      const squat = 'timeout 5 busybox httpd -f -p 127.0.0.1:10261 -h /opt 2>&1 || true';
      assert.match(await site.type(`systemctl stop outpost; ${squat}; systemctl start outpost`), /in use/);
    },
  },

  'credentials-gone': {
    async arrange(site) {
      await installWorking(site);
      await site.type(`rm -r ${paths.kubeconfig} /var/lib/kubelet/pki`);
    },
    failures: [/^fail /],
  },

  'kubelet-taken-off': {
    async arrange(site) {
      await installWorking(site);
      const takeOff = `rm /etc/systemd/system/kubelet.service.d/zz-outpost.conf
        systemctl daemon-reload; systemctl restart kubelet`;
      await site.type(takeOff);
      await site.follow((await site.verdict([/^fail .*kubelet/]))[0].fix);
      await site.verdict([]);
      await site.type(takeOff);
    },
    failures: [/^fail kubelet /, /^fail reboot kubelet would not work: it talks to/],
  },

  'plugin-on-the-host': {
    async arrange(site) {
      const { rig } = site;
      await installWorking(site);
      // As Calico's and Multus's do, this one asks the server that its kubeconfig names before a pod gets a network.
      const kubeconfig = '/etc/cni/net.d/asker.kubeconfig';
      const asker = `#!/bin/sh
        [ "$CNI_COMMAND" = ADD ] || exec /opt/ptp
        curl -sk --max-time 2 -o /dev/null "$(sed 's/server: //' ${kubeconfig})/version" && exec /opt/ptp\n`;
      await rig.write(kubeconfig, `server: ${rig.serverUrl}\n`);
      await rig.write('/opt/cni/asker', asker, '755');
      const ipam = { type: 'host-local', subnet: '10.244.7.0/24', routes: [{ dst: '0.0.0.0/0' }] };
      const plugins = [{ type: 'asker', ipam, kubeconfig }];
      await rig.write('/etc/cni/net.d/00-asker.conflist', { cniVersion: '0.4.0', name: 'asker', plugins });
      await site.type(`cp /usr/lib/cni/ptp /opt; cp /usr/lib/cni/* /opt/cni
        sed -i s,/usr/lib/cni,/opt/cni, /etc/containerd/config.toml`);
    },
    failures: [/^fail reboot the network plugin \(\/etc\/cni\/net.d\/asker.kubeconfig\) would not work/],
  },
};

/** A failure would hide whatever else is wrong, so only set-ups that should work share a node. */
const boots = [
  'renewing-plugin+company-proxy+eks+old-flags-and-a-squatter+rule-in-an-outage',
  ...Object.keys(rows).filter((name) => rows[name].failures),
];

for (const boot of process.env.ROWS?.split(',') ?? boots) {
  const chosen = boot.split('+').map((name) => rows[name] ?? assert.fail(`there is no row "${name}"`));
  const site = await openSite(async (pod, rig) => {
    for (const { kubeProxy } of chosen) await kubeProxy?.(pod, rig);
  });
  try {
    for (const { arrange } of chosen) await arrange(site);
    const [problem] = await site.verdict(chosen.flatMap(({ failures = [] }) => failures));
    if (!problem) await eventually(() => site.works(), patiently);
    await site.rebootOffline();
    const wait = problem ? { ...patiently, timeout: GIVE_UP_MS } : patiently;
    const works = await eventually(() => site.works(), wait).catch(() => false);
    report(boot, `doctor says "${problem?.line ?? 'ok'}", and the node ${works ? 'works' : 'does not work'}`);
    assert.equal(works, !problem);
  } finally {
    await site.rig.stop();
  }
}
