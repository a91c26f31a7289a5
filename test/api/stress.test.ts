import { expect, test } from '@jest/globals';
import { runScenario } from '../stress/launch.ts';

// The disks are mounted, which needs root. In CI its absence fails the run.
const mounting = process.getuid?.() === 0 || process.env.CI ? ['disks', 'power'] : [];

test.concurrent.each([
  ...mounting,
  'model',
  'calico',
  'servers',
  'access',
  'crashes',
  'links',
  'load',
  'bad-pod',
  'offline',
  'odd-input',
])(
  'the promises hold in the short version of the stress scenario "%s"',
  async (name) => {
    const { passed, output } = await runScenario(name, { SHORT: 'true' });
    expect(passed || output).toBe(true);
  },
  480_000,
);
