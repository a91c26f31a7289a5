import { expect, test } from '@jest/globals';
import type { Credential } from '../../../src/kube/credentials.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { eventually, sharedCluster } from '../../support/index.ts';
import { connect, connectByRelay, startImpostor } from './connect.ts';

const cluster = sharedCluster();
const admin = { cert: cluster.admin.options.cert, key: cluster.admin.options.key };

async function connectWith(held: { credential?: Credential }) {
  const current = () => {
    if (!held.credential) throw new UnreachableError('expired');
    return held.credential;
  };
  const hub = await connectByRelay({ credentials: { current, rejected() {} } });
  const changes: boolean[] = [];
  hub.nodeLink.onChange((online) => changes.push(online));
  return { ...hub, changes };
}

test.concurrent("the node's link follows its credentials though nobody asks, and its watches wait for them", async () => {
  const held: { credential?: Credential } = { credential: admin };
  const { nodeLink, link, watch, changes } = await connectWith(held);
  held.credential = undefined;
  await eventually(() => !nodeLink.online);
  expect(link.online).toBe(true);
  const waiting = watch('/api/v1/namespaces?fieldSelector=metadata.name=default', { waitForLink: true });
  held.credential = admin;
  await (await waiting).next();
  expect(changes).toEqual([false, true]);
});

test.concurrent("the node's link is down with the servers", async () => {
  const { relay, ask, changes } = await connectWith({ credential: admin });
  relay.refuse();
  await expect(ask('/version')).rejects.toThrow(UnreachableError);
  await relay.restore();
  await eventually(() => expect(changes).toEqual([false, true]));
});

test.concurrent("credentials that the server refuses take the node's link down, and the caller gets the 401", async () => {
  const held: { credential: Credential } = { credential: { token: 'revoked' } };
  const { nodeLink, ask, changes } = await connectWith(held);
  expect((await ask('/api/v1/nodes')).status).toBe(401);
  await eventually(() => !nodeLink.online);
  expect((await ask('/api/v1/nodes')).status).toBe(401);
  held.credential = admin;
  await eventually(() => expect(changes).toEqual([false, true]));
});

test.concurrent("a 401 from behind the server leaves the node's link up", async () => {
  const { url, requests } = await startImpostor((request, response) =>
    response.writeHead(request.url === '/version' ? 200 : 401).end(),
  );
  const { ask, nodeLink } = connect([url]);
  const changes: boolean[] = [];
  nodeLink.onChange((online) => changes.push(online));
  // The server is asked a second time only once its first answer has been taken in.
  await eventually(async () => {
    expect((await ask('/apis/aggregated.example/v1/things')).status).toBe(401);
    return requests.filter(({ url }) => url === '/version').length > 1;
  });
  expect(changes).toEqual([]);
});
