// The seeded property tests of the parsers, the store and the offline answers, with many more cases and a capped heap.
import { run } from '../support/index.ts';
import { report } from './scenario.ts';

const suites = {
  'test/unit/wire': 30,
  'test/unit/site/frames': 30,
  'test/unit/cache': 10,
  'test/api/cache/(differential|sharing)': 5,
};
const jest = [
  process.execPath,
  '--max-old-space-size=512',
  '--experimental-vm-modules',
  'node_modules/jest/bin/jest.js',
];

for (const [pattern, scale] of Object.entries(suites)) {
  const output = await run([...jest, '--runInBand', pattern], { env: { FUZZ_SCALE: `${scale}` } });
  report(`${pattern} with ${scale} times the cases`, output.trim().split('\n').at(-1)!);
}
