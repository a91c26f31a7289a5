import { availableParallelism } from 'node:os';

const project = (name, settings) => ({
  displayName: name,
  roots: ['<rootDir>/test'],
  testMatch: [`<rootDir>/test/${name}/**/*.test.ts`],
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['@swc/jest', { jsc: { target: 'esnext' } }] },
  ...settings,
});

// In CI a missing component fails the run, root among them.
const withNode = process.getuid() === 0 || process.env.CI;
if (!withNode) console.warn('Leaving out test/node, which needs root.');

// These need a network plugin's real programs, which are built by hand; see docs/development.md.
const { CALICO, FLANNEL } = process.env;
const plugins = [CALICO && 'calico', FLANNEL && 'flannel', CALICO && FLANNEL && 'canal'].filter(Boolean);
const withPlugins = {
  testMatch: plugins.map((name) => `<rootDir>/test/plugins/${name}.test.ts`),
  globalSetup: './test/support/jest/fetch-node.js',
};

export default {
  projects: [
    project('unit'),
    project('package'),
    // Jest runs a project's own set-up only where some of its tests are selected.
    project('api', { globalSetup: './test/support/jest/share-cluster.js' }),
    ...(withNode ? [project('node', { globalSetup: './test/support/jest/fetch-node.js' })] : []),
    ...(plugins.length > 0 ? [project('plugins', withPlugins)] : []),
  ],
  globalSetup: './test/support/jest/begin.js',
  testSequencer: './test/support/jest/slow-first.js',
  reporters: ['default', './test/support/jest/closing-line.js'],
  // More workers than cores, since the slowest tests mostly wait.
  maxWorkers: Math.min(availableParallelism() + 2, 8),
  testTimeout: 180_000,
  // What a failed test leaves open must not hold up the run; its processes die with it.
  forceExit: true,
};
