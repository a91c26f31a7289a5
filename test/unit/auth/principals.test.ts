import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { accountPrincipal } from '../../../src/auth/principal.ts';
import { Principals } from '../../../src/auth/principals.ts';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { NodePods } from '../../../src/pods/node-pods.ts';
import { times } from '../../support/fixtures.ts';

const HOUR = 3_600_000;
const jwt = (name: string, expires: number) =>
  `Bearer ${name}.${btoa(JSON.stringify({ exp: expires / 1000 }))}.signature`;
const from = (authorization: string) =>
  ownRequest('GET', '/api/v1/pods', { caller: { kind: 'token', authorization }, signal: new AbortController().signal });

/** Callers over a server that knows any token as the user that it names, except those named `bad…`. */
function setUp(tokens = new Map()) {
  const server = { requests: 0, refusing: false, clockAhead: 0, extra: {} };
  const send = async ({ caller }: any) => {
    server.requests++;
    const username = caller.authorization.split(/[ .]/)[1];
    return {
      status: server.refusing || username.startsWith('bad') ? 401 : 201,
      headers: { date: new Date(Date.now() + server.clockAhead).toUTCString() },
      body: Buffer.from(JSON.stringify({ status: { userInfo: { username, extra: server.extra } } })),
    };
  };
  const store = (table: object) => ({ table: () => Object.assign(table, { onRestore() {} }) }) as any;
  const callers = new Principals(store(tokens), new NodePods(store(new Map()), 0), send, SYSTEM_CLOCK);
  const handle = callers.stage(send);
  return { callers, handle, server, tokens };
}

beforeEach(() => void jest.useFakeTimers({ now: new Date('2030-01-01') }));
afterEach(() => void jest.useRealTimers());

test('a token is reviewed once, however many ask at the same time, and only its hash is kept', async () => {
  const { callers, server, tokens } = setUp();
  const identities = await Promise.all(times(5, () => callers.identify(from('Bearer ann.secret'))));
  await callers.identify(from('Bearer ann.secret'));
  expect(identities.map((identity) => identity?.user)).toEqual(times(5, () => 'ann'));
  expect(server.requests).toBe(1);
  expect(JSON.stringify([...tokens])).not.toContain('secret');
});

test('a refused token is not asked about again at once, nor given up for good', async () => {
  const { callers, server } = setUp();
  server.refusing = true;
  await callers.identify(from('Bearer ann'));
  server.refusing = false;
  expect(await callers.identify(from('Bearer ann'))).toBeUndefined();
  jest.advanceTimersByTime(10_000);
  expect(await callers.identify(from('Bearer ann'))).toMatchObject({ user: 'ann' });
});

test('tokens of one user with different scopes have different owners', async () => {
  const { callers, server } = setUp();
  const ownerWith = async (token: string, extra: object) => {
    server.extra = extra;
    return (await callers.identify(from(token)))!.owner;
  };
  const plain = await ownerWith('Bearer ann.1', {});
  expect(await ownerWith('Bearer ann.2', { 'authentication.kubernetes.io/credential-id': ['2'] })).toBe(plain);
  expect(await ownerWith('Bearer ann.3', { 'example.com/scopes': ['read'] })).not.toBe(plain);
});

test("endless tokens, good or bad, fill a bounded table and never push out a pod's", async () => {
  const { callers, tokens } = setUp();
  callers.pods.keep(new Set(['pod']), 10);
  callers.issued('Bearer of-the-pod', accountPrincipal('shop', 'till', 'pod'));
  for (let i = 0; i < 1500; i++) {
    jest.advanceTimersByTime(1);
    for (const token of [`bad${i}`, `user${i}`, `ann.${i}`]) await callers.identify(from(`Bearer ${token}`));
  }
  expect(tokens.size).toBeLessThanOrEqual(1025);
  expect(callers.known(from('Bearer of-the-pod'))).toMatchObject({ user: 'system:serviceaccount:shop:till' });
  expect(['ann.1499', 'ann.1490'].map((token) => callers.known(from(`Bearer ${token}`))?.user)).toEqual([
    'ann',
    undefined,
  ]);
});

test('a pod that never rereads its token keeps the first one through any number of rotations', () => {
  const { callers } = setUp();
  for (let i = 0; i < 30; i++) {
    callers.issued(`Bearer number-${i}`, accountPrincipal('shop', 'till', 'pod'));
    jest.advanceTimersByTime(HOUR);
    expect(callers.known(from('Bearer number-0'))).toBeDefined();
  }
});

test("a deleted pod's tokens go soon after it, and a new pod's survive a list that does not have it yet", () => {
  const { callers, tokens } = setUp();
  callers.pods.keep(new Set(['old']), 10);
  callers.issued('Bearer old', accountPrincipal('shop', 'till', 'old'));
  for (let tick = 0; tick < 4; tick++) callers.pods.keep(new Set(), 10);
  callers.pods.grace('new');
  callers.issued('Bearer new', accountPrincipal('shop', 'till', 'new'));
  expect(tokens.size).toBe(2);
  callers.pods.keep(new Set(), 10);
  expect([...tokens.values()].map(({ identity }) => identity.pod)).toEqual(['new']);
});

test('with no list of the pods, only the tokens of those that asked last are kept', () => {
  const { callers, tokens } = setUp();
  for (let i = 0; i < 1100; i++) {
    const pod = i % 500 === 0 ? 'lasting' : `job-${i}`;
    callers.pods.grace(pod);
    callers.issued(`Bearer ${pod}`, accountPrincipal('shop', 'till', pod));
  }
  expect(tokens.size).toBe(1024);
  expect(['lasting', 'job-1'].map((pod) => callers.known(from(`Bearer ${pod}`))?.pod)).toEqual(['lasting', undefined]);
});

test("tokens expire by the server's clock, whatever the node's does", async () => {
  const { callers } = setUp();
  const request = from(jwt('ann', Date.now() + HOUR));
  await callers.identify(request);
  jest.setSystemTime(new Date('2045-01-01'));
  expect(callers.known(request)).toBeDefined();
  jest.setSystemTime(0);
  jest.advanceTimersByTime(HOUR);
  expect(callers.known(request)).toBeUndefined();
});

test('a start in 1970 does not revive a token that was known to have expired', async () => {
  const { callers, tokens } = setUp();
  const [expired, valid] = [from(jwt('ann', Date.now() + HOUR)), from(jwt('bob', Date.now() + 9000 * HOUR))];
  await callers.identify(expired);
  jest.advanceTimersByTime(2 * HOUR);
  await callers.identify(valid);
  jest.setSystemTime(0);
  const restarted = setUp(tokens).callers;
  expect([expired, valid].map((request) => restarted.known(request)?.user)).toEqual([undefined, 'bob']);
});

test.each([
  ['for its age is honoured again', 2 * HOUR, true],
  ['for another reason stays withdrawn', 0, false],
])("a pod's token that was refused %s when kubelet gets it once more", async (_, clockAhead, honoured) => {
  const { callers, handle, server } = setUp();
  const token = jwt('pod', Date.now() + HOUR);
  callers.issued(token, accountPrincipal('shop', 'till', 'pod'));
  Object.assign(server, { refusing: true, clockAhead });
  await handle(from(token));
  expect(callers.known(from(token))).toBeUndefined();
  callers.reissued(token);
  expect(callers.known(from(token)) !== undefined).toBe(honoured);
});

test("version 0.1.0's owner goes on with the account whose token it has, and not with a namesake", () => {
  const tokenOf = (name: string, uid: string) =>
    `Bearer ${name}.${btoa(JSON.stringify({ 'kubernetes.io': { serviceaccount: { uid } } }))}.signature`;
  const earlier = setUp();
  for (const token of [tokenOf('a', 'first'), tokenOf('b', 'first'), tokenOf('c', 'second')])
    earlier.callers.issued(token, accountPrincipal('shop', 'till', 'pod'));
  for (const { identity } of earlier.tokens.values()) delete identity.uid;
  const [{ identity: stored }] = earlier.tokens.values();

  const { callers } = setUp(earlier.tokens);
  const ownerOf = (name: string, uid: string) => callers.known(from(tokenOf(name, uid)))!.owner;
  const rotated = (uid: string) =>
    callers.issued(tokenOf('new', uid), accountPrincipal('shop', 'till', 'pod', uid)).owner;
  expect([ownerOf('a', 'first'), ownerOf('b', 'first'), rotated('first')]).toEqual(times(3, () => stored.owner));
  expect(ownerOf('c', 'second')).not.toBe(stored.owner);
  expect(rotated('second')).toBe(ownerOf('c', 'second'));
  expect(new Set([stored.owner, rotated('second'), rotated('third')]).size).toBe(3);
});
