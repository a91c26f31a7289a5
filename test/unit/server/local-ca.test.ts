import { readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import { certificatesIn } from '../../../src/host/pki/key-pair.ts';
import { type LocalCa, openLocalCa } from '../../../src/host/pki/local-ca.ts';
import { makeServiceCa, openServiceCa, readServiceCa } from '../../../src/host/pki/service-ca.ts';
import { attempt, run, tempDir } from '../../support/index.ts';
import { recordingLog } from './front.ts';

const addresses = ['169.254.2.1', 'fd00::2:1'];
const dir = tempDir('pki');
let first: LocalCa;
beforeAll(async () => {
  first = await openLocalCa(dir, addresses, recordingLog());
});

const copyWith = (change: (pem: string) => string) => {
  const copy = tempDir('pki');
  writeFileSync(join(copy, 'local.pem'), change(readFileSync(join(dir, 'local.pem'), 'utf8')));
  return copy;
};

test.each([
  '-verify_ip 169.254.2.1',
  '-verify_ip fd00::2:1',
  '-verify_hostname kubernetes.default.svc',
  '-attime 1',
  '-attime 4102444800',
])('the chain passes openssl verify -x509_strict %s', async (check) => {
  const strict = ['openssl', 'verify', '-x509_strict', '-purpose', 'sslserver', '-CAfile', join(dir, 'ca.crt')];
  expect(await attempt([...strict, ...check.split(' ')], { input: first.serving.cert })).toMatchObject({ code: 0 });
});

test("the CA is constrained to the hub's names, and the only key on disk is the server's", async () => {
  const constraints = await run(['openssl', 'x509', '-noout', '-ext', 'nameConstraints'], { input: first.ca });
  expect(constraints).toMatch(/critical\s+Permitted:\s+IP:169.254.2.1\/255.255.255.255.*DNS:kubernetes.default\n/s);
  expect(readFileSync(join(dir, 'local.pem'), 'utf8')).toBe(first.serving.cert + first.ca + first.serving.key);
  expect(statSync(join(dir, 'local.pem')).mode & 0o777).toBe(0o600);
});

test('a restart keeps it', async () => {
  expect(await openLocalCa(dir, addresses, recordingLog())).toEqual(first);
});

test.each<[string, (pem: string) => string, string[]]>([
  ['a new address', (pem) => pem, ['169.254.9.9']],
  ['a truncated file', (pem) => pem.slice(0, 900), addresses],
  ['a file that lost its CA', (pem) => pem.replace(first.ca, ''), addresses],
])('%s gets a new CA, with a warning', async (_what, change, wanted) => {
  const [copy, log] = [copyWith(change), recordingLog()];
  const { ca } = await openLocalCa(copy, wanted, log);
  expect(ca).not.toBe(first.ca);
  expect(readFileSync(join(copy, 'ca.crt'), 'utf8')).toBe(ca);
  expect(log.lines[0]).toContain('replaced');
});

test("the Service's CA vouches for both certificates, leaves the local CA's file alone, and goes with that CA", async () => {
  const [copy, log] = [copyWith((pem) => pem), recordingLog()];
  const service = { clusterIP: 'fd00:10:96::1', names: ['kubernetes.default.svc.shop.example'] };
  const made = await makeServiceCa(copy, first, service, log, Date.now());
  expect(openServiceCa(copy, first, log)).toEqual({ ...made, clusterIP: service.clusterIP, since: expect.any(Number) });
  expect(readServiceCa(copy)).toBe(made.ca);
  expect(await openLocalCa(copy, addresses, log)).toEqual(first);

  const verify = async (ca: string, { cert }: { cert: string }, check: string) => {
    writeFileSync(join(copy, 'trusted'), ca);
    writeFileSync(join(copy, 'chain'), cert);
    const files = ['-CAfile', join(copy, 'trusted'), '-untrusted', join(copy, 'chain')];
    const command = ['openssl', 'verify', '-x509_strict', '-purpose', 'sslserver', ...files, ...check.split(' ')];
    return (await attempt(command, { input: String(certificatesIn(cert)[0]) })).code;
  };
  expect(await verify(made.ca, made.serving, `-verify_ip ${service.clusterIP}`)).toBe(0);
  expect(await verify(made.ca, made.serving, `-verify_hostname ${service.names[0]}`)).toBe(0);
  for (const ca of [made.ca, first.ca]) expect(await verify(ca, made.bridged, '-verify_ip 169.254.2.1')).toBe(0);
  expect(await verify(first.ca, made.serving, '-verify_ip 169.254.2.1')).not.toBe(0);

  expect(openServiceCa(copy, await openLocalCa(copy, ['169.254.9.9'], log), log)).toBeUndefined();
});
