import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { outpost, tempDir } from '../../support/index.ts';

// A filter module is a way to run code in the command's own process.
const allocating = `
  import { getHeapSpaceStatistics } from 'node:v8';
  const young = () => getHeapSpaceStatistics().find((space) => space.space_name === 'new_space').space_size;
  let peak = 0;
  for (let i = 0, kept = []; i < 2e6; i++) {
    kept[i % 1e6] = { i };
    if (i % 1e4 === 0) peak = Math.max(peak, young());
  }
  console.log(peak / 2 ** 20);
  process.exit();`;

test('the young generation does not grow under load', async () => {
  const module = join(tempDir(), 'allocating.mjs');
  writeFileSync(module, allocating);
  const { stdout } = await outpost(['filters', '--config=/dev/null', `--filter-module=${module}`]);
  expect(Number(stdout)).toBeGreaterThan(0);
  expect(Number(stdout)).toBeLessThan(4);
});
