const project = (name, settings) => ({
  displayName: name,
  roots: ['<rootDir>/test'],
  testMatch: [`<rootDir>/test/${name}/**/*.test.ts`],
  extensionsToTreatAsEsm: ['.ts'],
  transform: { '\\.ts$': ['@swc/jest', { jsc: { target: 'es2023' } }] },
  ...settings,
});

export default {
  // Jest runs a project's own set-up only where some of its tests are selected.
  projects: [
    project('unit'),
    project('api', { globalSetup: './test/support/jest/share-cluster.js' }),
    project('node'),
    project('package'),
  ],
  globalSetup: './test/support/jest/begin.js',
  testTimeout: 120_000,
  // What a failed test leaves open must not hold up the run; its processes die with it.
  forceExit: true,
};
