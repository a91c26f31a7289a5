import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { toleratingOf, withAutonomy } from '../../../src/controller/tolerations.ts';
import { autonomyOf, NOT_READY, toleratedSeconds, UNREACHABLE } from '../../../src/kube/autonomy.ts';

const edge = { 'openyurt.io/is-edge-worker': 'true' };
const duration = (value: string) => ({ 'node.openyurt.io/autonomy-duration': value });
const toleration = (key: string, tolerationSeconds?: number) => ({
  key,
  operator: 'Exists',
  effect: 'NoExecute',
  tolerationSeconds,
});
const usual = { annotations: {}, tolerations: [toleration(NOT_READY, 300), toleration(UNREACHABLE, 300)] };
const seconds = ({ tolerations }: any) => [NOT_READY, UNREACHABLE].map((taint) => toleratedSeconds(tolerations, taint));
const settle = (pod: any, autonomy?: number) => withAutonomy(pod, autonomy) ?? pod;

describe("a node's autonomy", () => {
  test.each([
    [duration('1h30m'), 5400],
    [duration('500ms'), 1],
    [duration('0'), Infinity],
    [duration('-1s'), Infinity],
    [{ 'node.beta.openyurt.io/autonomy': 'true' }, Infinity],
    [{ 'apps.openyurt.io/binding': 'true', ...duration('1h') }, Infinity],
  ])('%j lasts %d seconds', (annotations, expected) => {
    expect(autonomyOf({ labels: edge, annotations })).toEqual({ state: 'on', seconds: expected });
  });

  test.each(['', '3d', '600', 'true', '9999999h'])('%j is malformed', (value) => {
    expect(autonomyOf({ labels: edge, annotations: duration(value) })).toEqual({ state: 'malformed', value });
  });

  test('needs both the label and an annotation', () => {
    expect(autonomyOf({ annotations: duration('1h') }).state).toBe('off');
    expect(autonomyOf({ labels: edge, annotations: { 'node.beta.openyurt.io/autonomy': 'false' } }).state).toBe('off');
  });
});

describe("a pod's tolerations", () => {
  test('that its author changes during autonomy stay so afterwards', () => {
    const edited = {
      ...settle(usual, 3600),
      tolerations: [toleration(NOT_READY, 3600), toleration(UNREACHABLE, 9000)],
    };
    expect(withAutonomy(edited, 3600)).toBeUndefined();
    expect(seconds(settle(edited))).toEqual([300, 9000]);
  });

  test('that OpenYurt extended are right as they are, and are restored', () => {
    const annotations = {
      'apps.openyurt.io/original-not-ready-toleration-duration': '300',
      'apps.openyurt.io/original-unreachable-toleration-duration': '120',
    };
    const pod = { annotations, tolerations: [toleration(NOT_READY), toleration(UNREACHABLE)] };
    expect(withAutonomy(pod, Infinity)).toBeUndefined();
    expect(seconds(settle(pod))).toEqual([300, 120]);
  });

  test('of the largest int64 mean for ever', () => {
    const pod = toleratingOf({ spec: { containers: [], tolerations: [toleration(UNREACHABLE, 2 ** 63)] } });
    expect(settle(pod, 600).tolerations).toEqual([toleration(NOT_READY, 600), toleration(UNREACHABLE)]);
  });

  test("are the longer of the author's and the node's after any history, and other taints are tolerated as before", async () => {
    const tolerations = fc.array(
      fc.oneof(
        fc.record({
          key: fc.constantFrom('', NOT_READY, UNREACHABLE, 'other'),
          operator: fc.constant('Exists'),
          effect: fc.constant('NoExecute'),
          tolerationSeconds: fc.constantFrom(undefined, -1, 0, 300, 600, 7200),
        }),
        fc.record({
          key: fc.constantFrom(NOT_READY, UNREACHABLE),
          value: fc.constantFrom('', 'x'),
          effect: fc.constantFrom('', 'NoSchedule'),
        }),
      ),
      { maxLength: 4 },
    );
    const history = fc.array(fc.constantFrom(undefined, 60, 600, 3600, Infinity), { minLength: 1, maxLength: 5 });
    const property = fc.property(tolerations, history, (authored, autonomies) => {
      let pod = { annotations: {}, tolerations: authored };
      const asked = seconds(pod);
      for (const autonomy of autonomies) {
        pod = settle(pod, autonomy);
        expect(seconds(pod)).toEqual(asked.map((own) => Math.max(own, autonomy ?? own)));
        expect(withAutonomy(pod, autonomy)).toBeUndefined();
        expect(toleratedSeconds(pod.tolerations, 'other')).toBe(toleratedSeconds(authored, 'other'));
        expect(pod.tolerations.length).toBeLessThanOrEqual(authored.length + 2);
      }
      expect(settle(pod).annotations).toEqual({});
    });
    await fc.assert(property, { seed: 7, numRuns: 400 });
  });
});
