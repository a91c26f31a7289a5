import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { parseConnections } from '../../../src/doctor/connections.ts';
import { RequestRecorder } from '../../../src/doctor/request-recorder.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';

function tokenOf(uid: string) {
  const claims = {
    sub: 'till',
    'kubernetes.io': { namespace: 'shop', pod: { uid }, serviceaccount: { name: 'till' } },
  };
  return `Bearer head.${Buffer.from(JSON.stringify(claims)).toString('base64url')}.signature`;
}

function open(saved = new Map()) {
  const questions = new RequestRecorder(saved, SYSTEM_CLOCK);
  const ask = (url: string, pod?: string, status = 200) => {
    const caller = pod ? ({ kind: 'token', authorization: tokenOf(pod) } as const) : undefined;
    const request = { ...ownRequest('GET', url, { signal: AbortSignal.abort(), caller }), agent: 'kubelet' };
    return questions.stage(async () => ({ status, headers: {}, body: Buffer.alloc(0) }))(request);
  };
  const urls = () => questions.all().map(({ client }) => Object.values(client.questions).map(({ url }) => url));
  return { ask, urls, saved };
}

test('a list and the watches that follow it are one question, without their position', async () => {
  const { ask, urls } = open();
  await ask('/api/v1/pods?labelSelector=a&watch=true&resourceVersion=7&timeoutSeconds=300');
  await ask('/api/v1/pods?labelSelector=a&limit=500&resourceVersion=0');
  expect(urls()).toEqual([['/api/v1/pods?labelSelector=a']]);
});

test("no pod can grow the record, cause more than a few writes, or push out kubelet's questions or its own first", async () => {
  let writes = 0;
  const saved = new Map();
  saved.set = (key, value) => {
    writes++;
    return Map.prototype.set.call(saved, key, value);
  };
  const { ask, urls } = open(saved);
  await ask('/api/v1/services');
  await ask('/api/v1/nodes', 'greedy');
  for (let i = 0; i < 1000; i++) await ask(`/api/v1/namespaces/shop/configmaps/${i}`, 'greedy');
  expect(urls()[1]).toHaveLength(9);
  for (let i = 0; i < 1000; i++) await ask(`/apis/group${i}/v1/things?padding=${'x'.repeat(i * 4)}`, 'greedy');
  expect(urls()[1][0]).toBe('/api/v1/nodes');
  expect(writes).toBeLessThanOrEqual(65);

  for (let i = 0; i < 1000; i++) await ask('/version', `pod-${i}`);
  expect(urls()[0]).toEqual(['/api/v1/services']);
  expect(saved.size).toBe(257);
  expect(JSON.stringify([...saved])).not.toContain('Bearer');
});

test('a token that the server has not accepted leaves nothing', async () => {
  const { ask, urls } = open();
  for (const status of [401, 403, 404, 503]) await ask('/api/v1/nodes', 'forged', status);
  expect(urls()).toEqual([[]]);
});

test('questions outlive the hub, and not the boot', async () => {
  const { ask, saved } = open();
  await ask('/api/v1/nodes', 'till');
  expect(open(saved).urls()).toEqual([[], ['/api/v1/nodes']]);
  for (const client of saved.values()) client.boot = 'an earlier one';
  expect(open(saved).urls()).toEqual([[]]);
  expect(saved.size).toBe(0);
});

test("a dual-stack socket's peer reads as IPv4, an IPv6 one in its short form, and a listener not at all", () => {
  const row = (remote: string, state: string) => `  0: 0100007F:1000 ${remote} ${state} 0:0 0:0 0     0   0 77 1`;
  const table = [
    '  sl  local_address remote_address st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode',
    row('0000000000000000FFFF00000100600A:01BB', '01'),
    row('000000FD000000000000000001000000:01BB', '02'),
    row('00000000:0000', '0A'),
  ];
  expect(parseConnections(table.join('\n'))).toMatchObject([
    { remote: { host: '10.96.0.1', port: 443 }, state: 'open', inode: '77' },
    { remote: { host: 'fd00::1', port: 443 }, state: 'dialling' },
  ]);
});
