import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../src/base/clock.ts';
import { reflect } from '../../src/client/reflector.ts';
import type { Handler } from '../../src/kube/handler.ts';
import { withQuery } from '../../src/kube/request.ts';
import { failure } from '../../src/kube/status.ts';
import { contentTypeOf } from '../../src/wire/encoding.ts';
import { errorEvent } from '../../src/wire/watch.ts';
import { type Client, configMap, eventually, sharedCluster, times } from '../support/index.ts';
import { encodings } from '../unit/wire/cases.ts';

const cluster = sharedCluster();

/** With pages of two. */
const through =
  (client: Client): Handler =>
  async (request) => {
    const { url, headers, signal } = request.verb === 'list' ? withQuery(request, { limit: '2' }) : request;
    const response = await client.open(url, { headers, signal });
    return { status: response.statusCode!, headers: response.headers, body: response };
  };

function following(handle: Handler, namespace: string, accept: string) {
  const told: string[] = [];
  const stopping = new AbortController();
  const url = `/api/v1/namespaces/${namespace}/configmaps`;
  const done = reflect(
    handle,
    { url, accept, signal: stopping.signal, clock: SYSTEM_CLOCK },
    {
      listing: () => told.push('listing'),
      items: (batch) => told.push(...batch.map((item) => item.meta.name)),
      listed: () => told.push('listed'),
      events: (batch) =>
        told.push(...batch.flatMap(({ type, object }) => (type === 'BOOKMARK' ? [] : `${type} ${object.meta.name}`))),
      failed: (error) => told.push(error.message),
    },
  );
  const stop = () => {
    stopping.abort();
    return done;
  };
  return { told, stop };
}

test.each(encodings)(
  'in %s it reads every page, resumes a broken watch, and lists again after a 410',
  async (encoding) => {
    const namespace = await cluster.namespace('follow');
    await cluster.admin.createAll(times(3, (i) => configMap({ namespace, name: `c${i}` })));
    const watches: any[] = [];
    const handle: Handler = async (request) => {
      const response = await through(cluster.admin)(request);
      if (request.verb !== 'watch' || watches.push(response.body) !== 3) return response;
      return { ...response, body: errorEvent(encoding, failure(410, 'Expired', 'too old')).frame };
    };
    const { told, stop } = following(handle, namespace, contentTypeOf(encoding));
    for (const i of [0, 1]) {
      await eventually(() => watches.length > i);
      await cluster.admin.delete(configMap({ namespace, name: `c${i}` }));
      await eventually(() => told.includes(`DELETED c${i}`));
      watches[i].destroy(new Error('cut'));
    }
    await eventually(() => watches.length === 4);
    await stop();
    expect(told.join()).toBe('listing,c0,c1,c2,listed,DELETED c0,cut,DELETED c1,cut,listing,c2,listed');
  },
);

test("a refusal reaches the sink in the server's words, and is tried again", async () => {
  const { told, stop } = following(through(cluster.client()), 'default', contentTypeOf('protobuf'));
  await eventually(() => told.length >= 4);
  await stop();
  expect(told.slice(0, 4)).toEqual(times(2, () => ['listing', expect.stringContaining('is forbidden')]).flat());
});
