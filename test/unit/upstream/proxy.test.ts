import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { proxyFor } from '../../../src/upstream/proxy.ts';

const proxied = (server: string, NO_PROXY: string) =>
  proxyFor(new URL(`https://${server}`), undefined, { HTTPS_PROXY: 'proxy:3128', NO_PROXY }) !== undefined;

test.each([
  ['api.example.org', '', true],
  ['api.example.org', '*', false],
  ['api.example.org', 'other.org , Example.ORG', false],
  ['api.example.org', '.example.org', false],
  ['api.example.org', '*.example.org', false],
  ['example.org', '.example.org', true],
  ['notexample.org', 'example.org', true],
  ['api.example.org:6443', 'example.org:6443', false],
  ['api.example.org', 'example.org:6443', true],
  ['10.1.2.3:6443', '10.0.0.0/8', false],
  ['11.1.2.3:6443', '10.0.0.0/8,11.1.2.3/99', true],
  ['10.1.2.3:6443', '10.1.2.3:6443', false],
  ['[fd00::1]:6443', 'fd00::/8', false],
  ['[fd00::1]:6443', '[fd00:0::1]:6443', false],
  ['[fd00::1]:6443', 'fd00::2,10.0.0.0/8', true],
  ['127.0.0.1:6443', '', false],
  ['localhost:6443', '', false],
])('%s with NO_PROXY=%j goes through the proxy: %s', (server, exceptions, expected) => {
  expect(proxied(server, exceptions)).toBe(expected);
});

test('no NO_PROXY stops the hub', async () => {
  const piece = fc.constantFrom(...'10.1.2.3 fd00::1 [ ] : / 8 -1 999 . * , %eth0 example'.split(' '));
  const check = (pieces: string[], server: string) => typeof proxied(server, pieces.join('')) === 'boolean';
  await fc.assert(fc.property(fc.array(piece), fc.constantFrom('10.1.2.3', '[fd00::1]', 'a.example'), check), {
    seed: 1,
    numRuns: 500,
  });
});

test("the kubeconfig's proxy wins, and one of another kind is refused without showing its password", () => {
  const server = new URL('https://127.0.0.1');
  expect(proxyFor(server, 'http://mine:1', { HTTPS_PROXY: 'other:2', NO_PROXY: '*' })?.host).toBe('mine:1');
  expect(() => proxyFor(server, 'socks5://me:secret@mine', {})).toThrow(
    /^the kubeconfig's proxy-url is not an http:\/\/ or https:\/\/ URL$/,
  );
});
