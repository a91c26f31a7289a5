import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { projectRoot, run } from '../../support/index.ts';

const script = `
  import { once } from 'node:events';
  import { getHeapSpaceStatistics } from 'node:v8';
  import { Worker } from 'node:worker_threads';
  import { keepHeapSmall } from ${JSON.stringify(join(projectRoot, 'src/base/runtime-tuning.ts'))};
  const young = () => getHeapSpaceStatistics().find((space) => space.space_name === 'new_space').space_size;
  if (process.argv[1] === 'small') keepHeapSmall();
  await once(new Worker('', { eval: true, execArgv: [] }), 'exit');
  let peak = 0;
  for (let i = 0, kept = []; i < 2e6; i++) {
    kept[i % 2e5] = { i };
    if (i % 1e4 === 0) peak = Math.max(peak, young());
  }
  console.log(peak / 2 ** 20);`;

test('the young generation stops growing, also after a thread has started', async () => {
  const peakMb = async (mode: string) =>
    Number(
      await run([process.execPath, '--import=tsx', '--input-type=module', '-e', script, mode], { cwd: projectRoot }),
    );
  expect(await peakMb('default')).toBeGreaterThan(24);
  expect(await peakMb('small')).toBeLessThan(12);
});
