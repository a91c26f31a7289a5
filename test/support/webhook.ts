import { once } from 'node:events';
import { createServer } from 'node:https';
import type { ListenOptions } from 'node:net';
import { json } from 'node:stream/consumers';
import { collectionOf } from './client.ts';
import type { Cluster } from './cluster.ts';
import { eventually } from './eventually.ts';
import { injectedEnv, pod } from './fixtures.ts';

/**
 * A managed cluster's admission webhook: it writes the API server's public name into every new pod. The API server
 * looks for it on its own loopback `port`. Resolves once it is in force.
 */
export async function startInjector(
  cluster: Cluster,
  port: number,
  listen: ListenOptions = { host: '127.0.0.1', port },
) {
  const server = createServer(
    await cluster.certificate('injector', { hosts: ['127.0.0.1'] }),
    async (request, response) => {
      const { apiVersion, kind, request: review } = (await json(request)) as any;
      const patch = review.object.spec.containers.map(({ env = [] }, index: number) => ({
        op: 'add',
        path: `/spec/containers/${index}/env`,
        value: [...env, ...injectedEnv],
      }));
      const verdict = { uid: review.uid, allowed: true, patchType: 'JSONPatch', patch: btoa(JSON.stringify(patch)) };
      response
        .setHeader('content-type', 'application/json')
        .end(JSON.stringify({ apiVersion, kind, response: verdict }));
    },
  );
  await once(server.listen(listen).unref(), 'listening');

  await cluster.admin.create({
    apiVersion: 'admissionregistration.k8s.io/v1',
    kind: 'MutatingWebhookConfiguration',
    metadata: { name: 'public-name' },
    webhooks: [
      {
        name: 'public-name.cluster.invalid',
        clientConfig: { url: `https://127.0.0.1:${port}`, caBundle: btoa(cluster.ca) },
        rules: [{ apiGroups: [''], apiVersions: ['v1'], resources: ['pods'], operations: ['CREATE'] }],
        admissionReviewVersions: ['v1'],
        sideEffects: 'None',
        timeoutSeconds: 30,
      },
    ],
  });
  const probe = pod({ namespace: 'default', name: 'probe' });
  await eventually(async () => {
    const { spec } = await cluster.admin.create(probe, `${collectionOf(probe)}?dryRun=All`);
    return spec.containers[0].env.length > probe.spec.containers[0].env.length;
  });
  return server;
}
