import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { loadAll } from 'js-yaml';
import { freePort, outpost, projectRoot, sharedCluster, unique } from '../../support/index.ts';

const cluster = sharedCluster();

/** Each verb of each shipped rule, on its own. */
const grants = ['controller.yaml', 'controller-certificates.yaml']
  .flatMap((file) => loadAll(readFileSync(join(projectRoot, 'config', file), 'utf8')) as any[])
  .flatMap(({ metadata, rules = [] }) =>
    rules.flatMap((rule: any) =>
      rule.verbs.map((verb: string) => ({ namespace: metadata.namespace, rule: { ...rule, verbs: [verb] } })),
    ),
  );

test.each(grants.map((grant) => [grant.rule.verbs[0], grant.rule.resources.join(), grant]))(
  'without %s on %s the controller exits, naming that rule alone',
  async (verb, resource, missing) => {
    const user = unique('controller');
    for (const namespace of new Set(grants.map((grant) => grant.namespace))) {
      const rules = grants
        .filter((grant) => grant !== missing && grant.namespace === namespace)
        .map(({ rule }) => rule);
      await cluster.grant(user, rules, namespace);
    }
    const kubeconfig = cluster.kubeconfig(await cluster.certificate(user));
    const flags = [`--kubeconfig=${kubeconfig}`, `--serve-port=${await freePort()}`, '--approve-serving-certs'];
    const { code, stderr } = await outpost(['controller', ...flags]);
    expect(code).toBe(1);
    expect([...stderr.matchAll(/resources: \[(.*?)\].*?verbs: \[(.*?)\]/g)].map((match) => match.slice(1))).toEqual([
      [resource, verb],
    ]);
  },
);

test('outside a cluster it asks for --kubeconfig', async () => {
  const { code, stderr } = await outpost(['controller'], { env: { KUBERNETES_SERVICE_HOST: undefined } });
  expect([code, stderr]).toEqual([2, expect.stringContaining('--kubeconfig')]);
});
