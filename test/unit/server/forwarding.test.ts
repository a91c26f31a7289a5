import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT as log } from '../../../src/base/telemetry.ts';
import { ServiceForwarding } from '../../../src/host/forwarding.ts';
import { openLocalCa } from '../../../src/host/pki/local-ca.ts';
import { makeServiceCa } from '../../../src/host/pki/service-ca.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { eventually, tempDir } from '../../support/index.ts';

test.each([
  ['127.0.0.1', false],
  ['localhost', false],
  ['127.0.0.2', true],
])('a hub that has forwarded 127.0.0.1, and restarts with %s as its server, goes on: %s', async (host, forwards) => {
  const rootDir = tempDir();
  const local = await openLocalCa(join(rootDir, 'pki'), ['169.254.2.1'], log);
  await makeServiceCa(join(rootDir, 'pki'), local, { clusterIP: '127.0.0.1', names: [] }, log, Date.now());
  const cluster = { servers: [new URL(`https://${host}`)] };
  let asked = false;
  let published: unknown;
  const send = async () => {
    asked = true;
    throw new UnreachableError('the link is down');
  };
  const forwarding = new ServiceForwarding(
    { rootDir, address: '169.254.2.1', forwardPort: 10270, cluster, log, clock: SYSTEM_CLOCK } as any,
    { local, upstream: { send }, publish: (input: unknown) => (published = input) } as any,
  );
  await forwarding.start({ forward: async () => {} } as any);
  await eventually(() => asked || forwarding.report().problem !== undefined);
  forwarding.close();
  expect(published !== undefined).toBe(forwards);
  expect(forwarding.report().problem).toBe(forwards ? undefined : 'the hub itself reaches the API server through it');
});
