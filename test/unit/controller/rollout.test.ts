import { expect, test } from '@jest/globals';
import { nextStep, unavailableLimit } from '../../../src/controller/daemonsets/rollout.ts';
import type { DaemonPod, DaemonSetState } from '../../../src/controller/daemonsets/state.ts';

const date = 1_000_000;
const old = { hash: 'old' };
const fresh = { hash: 'new' };
const down = { readySince: undefined, containersReady: false };

/** The pods are named a, b, c…, and so are their nodes unless they name another. */
function step(given: Partial<DaemonPod>[], limit = 1, set: Partial<DaemonSetState> = {}) {
  const pods = given.map((pod, index) => {
    const name = 'abcdef'[index];
    return { metadata: { name, uid: name }, node: name, readySince: 0, containersReady: true, ...pod } as DaemonPod;
  });
  const { remove, againInMs } = nextStep({
    set: { desired: pods.length, misscheduled: 0, minReadySeconds: 0, ...set } as DaemonSetState,
    hash: 'new',
    pods: pods.toReversed(),
    limit,
    date,
    isOnline: (node) => node !== 'offline',
  });
  return { remove: remove.map(({ metadata }) => metadata.name).join(''), againInMs };
}

test.each<[string, string, ...Parameters<typeof step>]>([
  ['as many as the limit allows', 'ab', [old, old, old], 2],
  ['none with a limit of 0', '', [old, { ...old, ...down }], 0],
  ["past an offline node's old pod", 'b', [{ ...old, ...down, node: 'offline' }, old, old]],
  ['past a pod that was terminating as its node left', 'b', [{ ...old, terminating: true, node: 'offline' }, old]],
  ['none while a pod terminates', '', [{ ...old, terminating: true }, old]],
  ['none while a new pod is not Ready', '', [{ ...fresh, ...down }, old]],
  ['none while a new pod finds no room', '', [{ ...fresh, ...down, node: undefined }, old]],
  ['none while a node has no pod', '', [old, old], 1, { desired: 3 }],
  ["none where an offline node's pod hides that", '', [{ ...old, node: 'offline' }, old], 1, { misscheduled: 1 }],
  ['broken old pods at once, and no others', 'c', [old, { ...fresh, ...down }, { ...old, ...down }]],
  [
    'not a returning pod as if it were broken',
    '',
    [
      { ...fresh, ...down },
      { ...old, readySince: undefined },
    ],
  ],
  ['none of the current generation', '', [{ ...old, templateGeneration: '2' }], 1, { templateGeneration: '2' }],
])('a rollout deletes %s', (_, expected, ...given) => {
  expect(step(...given).remove).toBe(expected);
});

test('a new pod counts as available only after minReadySeconds', () => {
  const pods = [{ ...fresh, readySince: date - 4000 }, old];
  expect(step(pods, 1, { minReadySeconds: 10 })).toEqual({ remove: '', againInMs: 6000 });
  expect(step(pods, 1, { minReadySeconds: 4 }).remove).toBe('b');
});

test.each([
  ['10%', 3],
  ['2', 2],
  ['0%', 0],
  ['-1', undefined],
  ['half', undefined],
])('max-unavailable %s of 21 nodes is %s', (maxUnavailable, limit) => {
  expect(unavailableLimit({ maxUnavailable, desired: 21 } as DaemonSetState)).toBe(limit);
});
