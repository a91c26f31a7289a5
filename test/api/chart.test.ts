import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { load } from 'js-yaml';
import { readSettingsFile } from '../../src/cli/settings/file.ts';
import { settingsTable } from '../../src/cli/settings/index.ts';
import { chart, helm, plainManifests, renderChart } from '../support/chart.ts';
import { Daemon, freePort, outpostCommand, projectRoot, startCluster, tempDir } from '../support/index.ts';

const text = (path: string) => readFileSync(join(projectRoot, path), 'utf8');
const podOf = (objects: any[], kind: string) => objects.find((it) => it.kind === kind).spec.template.spec;

/** As the hub reads them, once kubelet has expanded the variable. */
function hubSettings(objects: any[]) {
  const { value } = podOf(objects, 'DaemonSet').initContainers[0].env.find(
    ({ name }: any) => name === 'OUTPOST_SETTINGS',
  );
  const file = join(tempDir(), 'outpost.yaml');
  writeFileSync(file, value.replaceAll('$$', '$'));
  return readSettingsFile(file, settingsTable);
}

const everything = {
  namespace: 'edge-system',
  image: { pullSecrets: ['registry'] },
  daemonSetStrategies: true,
  otaUpgrades: true,
  hub: { settings: { 'enable-pool-service-topology': true, 'dummy-if-ip': 'fd00::7', 'forward-port': 10300 } },
  installer: { maxUnavailable: '10%' },
  controller: { sites: true, approveServingCerts: true, extraArgs: ['--v=2'] },
  networkPolicyNamespaces: ['default', 'edge-system'],
};

test('the plain manifests are what `make manifests` makes of the chart', async () => {
  for (const [name, made] of Object.entries(await plainManifests())) expect(text(`config/${name}`)).toBe(made);
});

test("the chart passes Helm's lint, and has the program's version", async () => {
  await helm(['lint', '--strict', chart]);
  const { version } = JSON.parse(text('package.json'));
  expect(load(text('config/chart/Chart.yaml'))).toMatchObject({ version, appVersion: version });
});

test('by default hubs annotate their nodes, and nothing may delete a pod', async () => {
  const objects = await renderChart();
  expect(hubSettings(objects)).toEqual({ annotateNode: true });
  expect(podOf(objects, 'Deployment').containers[0].args).toEqual(['controller', '--bind-address=0.0.0.0']);
  expect(objects.flatMap(({ rules = [] }) => rules.flatMap(({ verbs }: any) => verbs))).not.toContain('delete');
});

test('settings reach the hub as they were written', async () => {
  const settings = { 'cache-max-size': 268435456, 'nodepool-name': '$(HOME)$$', 'annotate-node': false };
  expect(hubSettings(await renderChart({ hub: { settings } }))).toEqual({
    cacheMaxSize: 268435456,
    nodepoolName: '$(HOME)$$',
    annotateNode: false,
  });
  expect(hubSettings(await renderChart({ hub: { settings: null } }))).toEqual({});
  expect(hubSettings(await renderChart(everything))).toMatchObject({ namespace: 'edge-system', otaUpgrades: true });
});

test("the controller stays off edge nodes, and off the hub's nodes however they are selected", async () => {
  const objects = await renderChart({ hub: { nodeSelector: { 'openyurt.io/is-edge-worker': null, site: 'shop' } } });
  expect(podOf(objects, 'DaemonSet').nodeSelector).toEqual({ 'kubernetes.io/os': 'linux', site: 'shop' });
  const { nodeAffinity } = podOf(objects, 'Deployment').affinity;
  expect(nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms).toEqual([
    {
      matchExpressions: [
        { key: 'openyurt.io/is-edge-worker', operator: 'NotIn', values: ['true'] },
        { key: 'site', operator: 'NotIn', values: ['shop'] },
      ],
    },
  ]);
});

test.each([
  [{ uninstal: true }, /uninstal/],
  [{ uninstall: 'false' }, /uninstall/],
  [{ installer: { maxUnavailable: 0 } }, /maxUnavailable/],
  [{ installer: { timeout: 'soon' } }, /timeout/],
  [{ hub: { settings: { annotateNode: false } } }, /as annotate-node/],
  [{ hub: { settings: { 'join-token': 'abcdef.0123456789abcdef' } } }, /would be readable/],
  [{ otaUpgrades: true }, /otaUpgrades needs daemonSetStrategies/],
])('the chart refuses %j', async (values, why) => {
  await expect(renderChart(values)).rejects.toThrow(why);
});

test('a real API server takes the chart, with all of it switched on, and the controller starts with what it grants', async () => {
  const cluster = await startCluster();
  for (const name of Object.keys(await plainManifests())) {
    await cluster.kubectl(['apply', '--dry-run=server', `--filename=${join(projectRoot, 'config', name)}`]);
  }
  await cluster.kubectl(['create', 'namespace', everything.namespace]);
  await helm(['install', 'outpost', chart], { cluster });
  await helm(['upgrade', 'outpost', chart], { cluster, values: everything });

  const { args } = podOf(await renderChart(everything), 'Deployment').containers[0];
  const token = await cluster.token(everything.namespace, 'outpost-controller');
  await (await cluster.grant('nobody', [], 'default'))();
  await (await cluster.grant('nobody', []))();
  const port = await freePort();
  const flags = [`--kubeconfig=${cluster.kubeconfig({ token })}`, '--bind-address=127.0.0.1', `--serve-port=${port}`];
  const controller = new Daemon([...outpostCommand, ...args, ...flags]).start();
  const metrics = async () => (await fetch(`http://127.0.0.1:${port}/metrics`)).text();
  await controller.until(async () => expect(await metrics()).toContain('outpost_controller_sites_enabled 1'));
  await controller.stop();

  await helm(['uninstall', 'outpost'], { cluster });
  await cluster.stop();
});
