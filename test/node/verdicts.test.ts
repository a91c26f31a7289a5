import { afterAll, beforeAll, describe, expect, jest, test } from '@jest/globals';
import { configMap, eventually, secret } from '../support/node/index.ts';
import { openSite, patiently, type Site } from './verdicts/site.ts';

// The set-ups that concern one pod, which share a boot. Those that concern the node are in test/stress/verdicts.stress.ts.
jest.setTimeout(400_000);

const account = '/var/run/secrets/kubernetes.io/serviceaccount';
const hub = 'https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT';
const prices = '/api/v1/namespaces/default/configmaps/prices';
const curl = `curl -sf -o /dev/null --max-time 3 --cacert ${account}/ca.crt`;
const call = (url: string, flags = '') => `${curl} -H "Authorization: Bearer $(cat ${account}/token)" ${flags} ${url}`;
const cached = { 'outpost/cache': 'true' };

interface Row {
  /** The pod's. */
  name: string;
  what: string;
  /** What the pod needs to succeed. It runs every few seconds, or with `once` only at the start. */
  needs: string;
  once?: boolean;
  annotations?: Record<string, string>;
  spec?: object;
  /** What doctor says, where the pod would not work. */
  finding?: RegExp;
}

const rows: Row[] = [
  { name: 'cached', what: 'asks for caching', needs: call(hub + prices), annotations: cached },
  {
    name: 'uncached',
    what: 'is not cached, and asked only before the hub last restarted',
    needs: call(hub + prices),
    once: true,
    finding: /^warn clients default\/uncached would lose the API: the hub would refuse to get configmaps$/,
  },
  {
    name: 'writer',
    what: 'must write',
    needs: call(hub + prices, `-X PATCH -H 'Content-Type: application/merge-patch+json' -d {}`),
    annotations: cached,
    finding: /^warn clients default\/writer .* refuse to patch configmaps$/,
  },
  {
    name: 'direct',
    what: 'names the API server, and connects only for a moment',
    needs: call(`$SERVER${prices}`),
    annotations: cached,
    finding: /^warn clients default\/direct .* it talks to 10\.77\.0\.1:\d+, past the hub$/,
  },
  {
    name: 'by-name',
    what: 'dials kubernetes.default.svc',
    needs: call(`https://kubernetes.default.svc${prices}`),
    annotations: cached,
  },
  {
    name: 'first-ca',
    what: 'trusts only the first certificate in ca.crt',
    needs: `sed /END/q ${account}/ca.crt >/tmp/first; ${call(hub + prices, '--cacert /tmp/first')}`,
    annotations: cached,
  },
  {
    name: 'own-ca',
    what: "trusts only its own copy of the cluster's CA",
    needs: call(hub + prices, '--cacert /login/ca'),
    annotations: cached,
    spec: { volumes: { login: { secret: { secretName: 'login' } } } },
    finding: /^warn clients default\/own-ca would lose the API/,
  },
  {
    name: 'proxied',
    what: "has the company's proxy variables",
    needs: call(hub + prices),
    annotations: cached,
    spec: { env: [{ name: 'HTTPS_PROXY', value: 'http://10.77.0.1:3128' }] },
  },
  {
    name: 'pulling',
    what: 'always pulls its image',
    needs: 'true',
    spec: { container: { imagePullPolicy: 'Always' } },
    finding: /^fail reboot default\/pulling would not start: imagePullPolicy is Always$/,
  },
];

let site: Site;
const podOf = (name: string) => ({ metadata: { namespace: 'default', name } });
const findings = rows.flatMap(({ finding }) => finding ?? []);

function manifest({ name, needs, once, annotations, spec: { env = [], container, ...spec } = {} as any }: Row & any) {
  const script = once
    ? `until ${needs}; do sleep 1; done; exec sleep 2147483647`
    : `while :; do ${needs}; sleep 5; done`;
  const variables = [...env, { name: 'SERVER', value: site.rig.serverUrl }];
  const pod = site.rig.pod(
    { name, labels: { app: name }, annotations },
    { script, ...spec, container: { env: variables, ...container } },
  );
  return pod;
}

beforeAll(async () => {
  site = await openSite();
  const { cluster } = site.rig;
  await cluster.grant('system:serviceaccount:default:default', [
    { resources: ['configmaps'], verbs: ['get', 'patch'] },
  ]);
  await cluster.admin.createAll([
    configMap({ namespace: 'default', name: 'prices' }),
    secret({ namespace: 'default', name: 'login' }, { ca: cluster.ca }),
  ]);
});

afterAll(() => site?.rig.stop());

test('kube-proxy and DNS that were never restarted fail the reboot, until the fix is typed', async () => {
  await site.type('outpost install');
  const problems = await site.verdict([
    /^fail reboot kube-proxy \(kube-system\/kube-proxy\) would not work: it talks to 10\.77\.0\.1:\d+, past the hub$/,
    /^fail reboot DNS \(kube-system\/coredns\) would not work: it talks to 10\.96\.0\.1:443, past the hub$/,
  ]);
  await site.follow(problems[0].fix);
  await site.verdict([]);
});

describe('with a pod for each set-up', () => {
  const mended = { name: 'mended', needs: call(hub + prices) };
  let mendedPod: any;

  beforeAll(async () => {
    const { admin } = site.rig.cluster;
    const { metadata, spec } = manifest(mended);
    await admin.createAll([
      ...rows.map(manifest),
      site.rig.pod({ name: 'done' }, { script: 'true', restartPolicy: 'Never' }),
      {
        apiVersion: 'apps/v1',
        kind: 'Deployment',
        metadata,
        spec: { selector: { matchLabels: metadata.labels }, template: { metadata: { labels: metadata.labels }, spec } },
      },
    ]);
  });

  test("doctor names each that would not work and no other, and a Deployment's fix works as typed", async () => {
    const warning = /^warn clients default\/mended-.* refuse to get configmaps$/;
    const problems = await site.verdict([...findings, warning]);
    await site.follow(problems.find(({ line }) => warning.test(line))!.fix);
    mendedPod = await eventually(async () => {
      const pods = await site.rig.cluster.admin.list('/api/v1/namespaces/default/pods?labelSelector=app%3Dmended');
      return pods.length === 1 && pods[0].metadata.annotations?.['outpost/cache'] && pods[0];
    }, patiently);
    // Those that get no finding have asked by now, so doctor's silence about them means something.
    await eventually(() => site.succeeds(mendedPod, mended.needs), patiently);
    for (const { name, needs } of rows.filter(({ finding }) => !finding)) {
      await eventually(() => site.succeeds(podOf(name), needs), patiently);
    }
    await site.type('systemctl restart outpost');
    await site.verdict(findings);
    expect((await site.doctor()).map(({ line }) => line).join()).not.toContain('default/done');
  });

  describe('after a reboot with no uplink', () => {
    beforeAll(() => site.rebootOffline());

    test("CoreDNS resolves a Service's name, and the Service answers", async () => {
      expect(await eventually(() => site.works(), patiently)).toBe(true);
    });

    test.each(rows.filter(({ finding }) => !finding))('a pod that $what works', async ({ name, needs }) => {
      expect(await eventually(() => site.succeeds(podOf(name), needs), patiently)).toBe(true);
    });

    test('the Deployment that was mended works', async () => {
      expect(await eventually(() => site.succeeds(mendedPod, mended.needs), patiently)).toBe(true);
    });

    test.each(rows.filter(({ finding }) => finding))('a pod that $what does not', async ({ name, needs, finding }) => {
      if (!finding!.source.includes('not start')) await eventually(() => site.rig.containerOf(podOf(name)), patiently);
      expect(await site.succeeds(podOf(name), needs)).toBe(false);
    });
  });
});
