import { expect, test } from '@jest/globals';
import { runInstaller } from '../../../src/install/installer.ts';
import type { JobResult } from '../../../src/install/node-job.ts';
import { tempDir } from '../../support/index.ts';

/** A pod whose jobs end in these ways, in turn. `start` runs its init container at that second. */
function podWith(...results: (JobResult | Error)[]) {
  const stateDir = tempDir('state');
  const [jobs, printed]: [number[], string[]] = [[], []];
  const start = (second: number) =>
    runInstaller({
      stateDir,
      clock: { now: () => 0, date: () => second * 1000 },
      print: (line) => printed.push(line),
      async job() {
        const result = results[jobs.push(second) - 1];
        if (result instanceof Error) throw result;
        return result;
      },
    }).then(
      () => true,
      () => false,
    );
  async function startAt(...seconds: number[]) {
    const outcomes = [];
    for (const second of seconds) outcomes.push(await start(second));
    return outcomes;
  }
  return { jobs, printed, startAt };
}

const done = { succeeded: true, output: 'running' };
const rolledBack = { succeeded: false, output: 'Rolling back.\nthe hub exited' };

test('a pod that has done its job does nothing after a reboot', async () => {
  const pod = podWith(done);
  expect(await pod.startAt(100, 100_000, 0)).toEqual([true, true, true]);
  expect(pod.jobs).toEqual([100]);
});

test('a failure that changed nothing is tried again soon, and then less often', async () => {
  const pod = podWith({ succeeded: false, output: 'no link' }, new Error('no room'), done);
  expect(await pod.startAt(0, 10, 20, 40, 50)).toEqual([false, false, false, false, true]);
  expect(pod.jobs).toEqual([0, 20, 50]);
});

test('a rollback is not repeated for an hour, and each start until then says why it happened', async () => {
  const pod = podWith(rolledBack, done);
  expect(await pod.startAt(0, 3599, 3600)).toEqual([false, false, true]);
  expect(pod.printed).toEqual([rolledBack.output, rolledBack.output, done.output]);
});

test('a clock that has gone back does not hold off the next attempt', async () => {
  expect(await podWith(rolledBack, done).startAt(1_000_000, 5)).toEqual([false, true]);
});
