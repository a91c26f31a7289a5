import { expect, test } from '@jest/globals';
import { NODE } from '../../../src/auth/principal.ts';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { RelistBackOff } from '../../../src/cache/views/feeds.ts';

test('a pod with two lists under way has room again once one fails, and holds up nobody else', async () => {
  const pace = new RelistBackOff(SYSTEM_CLOCK);
  const [pod, other] = ['pod', 'other'].map((name) => ({ owner: name, user: name, agent: 'coredns' }));
  const kubelet = { ...NODE, agent: 'kubelet' };
  for (const owner of [pod, kubelet, kubelet]) void pace.during(owner, new Promise(() => {}));
  const failing = pace.during(pod, Promise.reject(new Error('refused')));
  expect([pod, other, kubelet].map((owner) => pace.hasRoom(owner))).toEqual([false, true, true]);
  await expect(failing).rejects.toThrow('refused');
  expect(pace.hasRoom(pod)).toBe(true);
});
