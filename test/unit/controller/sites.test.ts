import { describe, expect, test } from '@jest/globals';
import { agreedSince, witnessesAgainst } from '../../../src/controller/dead-nodes.ts';
import { elect, LEADER_GRACE_MS } from '../../../src/controller/election.ts';
import { type NodeState, nodeStateOf } from '../../../src/controller/node-state.ts';
import { Pools } from '../../../src/controller/pools.ts';
import { namesFor, parseName } from '../../../src/controller/site-plans.ts';
import { releaseAfterOf } from '../../../src/kube/autonomy.ts';

const ready: NodeState = {
  ...nodeStateOf({}, 'uid'),
  pool: 'shop',
  address: '10.0.0.1',
  mayLead: true,
  outage: undefined,
};
const silent = { outage: '2030-01-01T00:00:00Z' };

/** The pool `shop` after these batches of changes, each at its time. */
function shopAfter(...history: [at: number, changes: Record<string, Partial<NodeState>>][]) {
  const pools = new Pools();
  const nodes = new Map<string, NodeState>();
  for (const [at, changes] of history) {
    const before = new Map(Object.keys(changes).map((name) => [name, nodes.get(name)]));
    for (const [name, change] of Object.entries(changes)) nodes.set(name, { ...ready, ...change });
    pools.update(nodes, before, at);
  }
  return pools.get('shop');
}

describe('an election', () => {
  const leaders = (sitting: string[], pool: ReturnType<typeof shopAfter>, now: number) =>
    elect(sitting, pool.candidates, now).leaders.map(({ name }) => name);

  test('takes the first two by name of the labelled nodes that are Ready and have an address', () => {
    const pool = shopAfter([0, { f: {}, e: {}, d: {}, c: { address: undefined }, b: silent, a: { mayLead: false } }]);
    expect(leaders([], pool, 0)).toEqual(['d', 'e']);
  });

  test('replaces a leader that is not Ready after the grace period, and says when that ends', () => {
    const pool = shopAfter([0, { a: {}, b: {}, c: {} }], [100, { a: silent }]);
    const { validUntil } = elect(['a', 'b'], pool.candidates, 100);
    expect(validUntil).toBe(100 + LEADER_GRACE_MS);
    expect(leaders(['a', 'b'], pool, validUntil - 1)).toEqual(['a', 'b']);
    expect(leaders(['a', 'b'], pool, validUntil)).toEqual(['b', 'c']);
  });

  test('keeps the leaders of an offline site for ever, unless they lose the label', () => {
    const pool = shopAfter([0, { a: silent, b: silent, c: { ...silent, mayLead: false } }]);
    expect(leaders(['b', 'a'], pool, 1e12)).toEqual(['b', 'a']);
    expect(leaders(['c', 'a'], pool, 1)).toEqual(['a']);
  });
});

describe('the witnesses against a node', () => {
  const missing = { missedPeers: ['lost'] };
  const witnesses = (...history: Parameters<typeof shopAfter>) => {
    const pool = shopAfter(...history);
    return witnessesAgainst(pool.members.get('lost')!, pool);
  };

  test('are the Ready nodes of its pool', () => {
    const found = witnesses([0, { lost: {}, a: missing, b: silent, c: { pool: 'other' } }], [1, { lost: silent }]);
    expect(found.map(({ name }) => name)).toEqual(['a']);
  });

  test.each<[string, Parameters<typeof shopAfter>]>([
    [
      'it was not Ready when first seen',
      [
        [0, { a: missing }],
        [1, { lost: silent }],
      ],
    ],
    [
      'a node joined in the same batch',
      [
        [0, { lost: {} }],
        [1, { lost: silent, a: missing }],
      ],
    ],
    [
      'a node came from another pool',
      [
        [0, { lost: {}, a: { pool: 'other' } }],
        [1, { lost: silent }],
        [2, { a: missing }],
      ],
    ],
    [
      'a Node was made anew',
      [
        [0, { lost: {}, a: {} }],
        [1, { lost: silent }],
        [2, { a: { ...missing, uid: 'new' } }],
      ],
    ],
    [
      'a newcomer does not miss it',
      [
        [0, { lost: {}, a: missing }],
        [1, { lost: silent }],
        [2, { b: {} }],
      ],
    ],
  ])('are none if %s', (_, history) => {
    expect(witnesses(...history)).toEqual([]);
  });

  test('start their count again when one of them has just come back', () => {
    const first: Parameters<typeof shopAfter> = [
      [0, { lost: {}, a: missing, b: { ...missing, ...silent } }],
      [10, { lost: silent }],
    ];
    expect(agreedSince(witnesses(...first), undefined, 10)).toBe(10);
    expect(agreedSince(witnesses(...first), 10, 500)).toBe(10);
    expect(agreedSince(witnesses(...first, [900, { b: missing }]), 10, 900)).toBe(900);
    expect(agreedSince([], 10, 900)).toBeUndefined();
  });
});

test.each(['', '0', '-5m', '300', '1d', '9999999h'])('release-dead-after %j is malformed', (value) => {
  expect(releaseAfterOf({ annotations: { 'outpost/release-dead-after': value } })).toEqual({
    state: 'malformed',
    value,
  });
});

test("a ConfigMap's name leads back to its pool, and other names lead nowhere", () => {
  expect(namesFor(['leader-hub-a', 'Shop_7']).map((name) => parseName(name)?.pool)).toEqual([
    'leader-hub-a',
    'leader-hub-a',
  ]);
  expect(['coredns', 'leader-hub-'].map(parseName)).toEqual([undefined, undefined]);
});
