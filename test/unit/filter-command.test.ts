import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { describe, expect, test } from '@jest/globals';
import { dump, loadAll } from 'js-yaml';
import { readSaved } from '../../src/cli/filter/saved.ts';
import { endpointSlice, injectedEnv, node, outpost, pod, publicName, service, tempDir } from '../support/index.ts';

const injected = pod({ namespace: 'shop', name: 'till' }, { env: injectedEnv });
const plain = pod({ namespace: 'shop', name: 'plain' });
const listOf = (items: object[]) => ({ apiVersion: 'v1', items, kind: 'List', metadata: { resourceVersion: '' } });
const asJson = (value: object) => `${JSON.stringify(value, null, 4)}\n`;
const asYaml = (value: object) => dump(value, { seqNoIndent: true, noRefs: true, quoteStyle: 'double' });
const redirected = (text: string) => text.replace(publicName, '169.254.2.1').replace('"443"', '"10268"');
const filter = (input: string | Buffer, ...args: string[]) =>
  outpost(['filter', '-', '--config=/dev/null', ...args], { input });

test('filters lists the chain in order, with what the flags leave on', async () => {
  const { stdout } = await outpost(['filters', '--config=/dev/null', '--disabled-resource-filters=serviceenvupdater']);
  expect(stdout).toMatch(/^ORDER +NAME +STATE +RESOURCES +AGENTS +SUMMARY\n1 +servicetopology +on /);
  expect(stdout).toMatch(/ serviceenv +off +pods +kubelet +Points /);
});

test.each([asJson, asYaml])("filter prints kubectl's List again, with only the variables changed", async (print) => {
  const text = print(listOf([plain, injected]));
  const file = join(tempDir(), 'pods');
  writeFileSync(file, text);
  expect(await outpost(['filter', file, '--config=/dev/null'])).toEqual({
    code: 0,
    stdout: redirected(text),
    stderr: 'For kubelet: 2 read, 1 changed, 0 hidden.\n',
  });
});

test('--diff names the filters, for the agent that is asked for, and knows Services from earlier in the file', async () => {
  const annotations = { 'openyurt.io/topologyKeys': 'kubernetes.io/hostname', 'svc.openyurt.io/discard': 'true' };
  const metadata = { namespace: 'shop', name: 'web' };
  const objects = [injected, service({ ...metadata, annotations }, { type: 'LoadBalancer' }), endpointSlice(metadata)];
  const input = objects.map(asJson).join('');
  const { stdout } = await filter(input, '--diff', '--agent=Kube-Proxy/v1', '--node-name=node-1');
  expect(stdout.match(/^\w.*/gm)).toEqual([
    'Service shop/web: hidden by discardcloudservice',
    'EndpointSlice shop/web: changed by servicetopology',
  ]);
  expect(stdout.match(/^-.*nodeName.*/gm)).toEqual(['-  nodeName: node-0', '-  nodeName: node-2']);
  expect(await filter(input, '--agent=kube-proxy')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('--node-name'),
  });
});

test("it knows the pool's Nodes, whatever came before them, and names the resources that nothing filters", async () => {
  const metadata = { namespace: 'shop', name: 'web' };
  const objects = [
    endpointSlice({ ...metadata, name: 'first' }),
    node({ name: 'node-2', labels: { 'apps.openyurt.io/nodepool': 'north' } }),
    service({ ...metadata, annotations: { 'openyurt.io/topologyKeys': 'openyurt.io/nodepool' } }),
    endpointSlice(metadata),
    ...['Gateway', 'Policy', 'Box'].map((kind) => ({ apiVersion: 'a.example/v1', kind, metadata })),
  ];
  const flags = ['--agent=kube-proxy', '--node-name=node-1', '--nodepool-name=north', '--enable-pool-service-topology'];
  const { stdout, stderr } = await filter(objects.map(asJson).join(''), '--diff', ...flags);
  expect(stdout.match(/^-.*nodeName.*/gm)).toEqual(['-  nodeName: node-0']);
  expect(stderr).toContain('It has no filter for nodes, gateways.a.example, policies.a.example, boxes.a.example.');
});

test.each([asJson, asYaml])('integers beyond a double survive in a changed object', async (print) => {
  const text = print({ ...injected, status: { observedGeneration: 12345 } }).replace('12345', '9223372036854775807');
  expect((await filter(text)).stdout).toBe(redirected(text));
});

describe('a saved file', () => {
  /** Read a few bytes at a time, and printed again. */
  async function reprinted(content: string | Buffer) {
    const bytes = Buffer.from(content);
    const chunks = Array.from({ length: Math.ceil(bytes.length / 7) }, (_, i) => bytes.subarray(i * 7, i * 7 + 7));
    const { syntax, parts } = await readSaved(Readable.from(chunks));
    const found = await Readable.from(parts).toArray();
    return { kinds: found.flatMap((part) => part.type?.kind ?? []), text: found.map(syntax.printer()).join('') };
  }

  const list = listOf([plain, { ...injected, note: 'é\n---\n- items:\n' }]);
  const windows = (text: string) => `\uFEFF${text.replaceAll('\n', '\r\n')}`;

  test.each([
    ['JSON with a BOM and CRLF', windows(asJson(list))],
    ["PowerShell's UTF-16", Buffer.from(windows(asYaml(list)), 'utf16le')],
    ['JSON on one line', JSON.stringify(list)],
    [
      'YAML with indented items and comments',
      `# saved\n---\n${dump(list, { noRefs: true }).replace('items:\n', 'items: # two\n\n')}...`,
    ],
    ['YAML in flow style', dump(list, { flowLevel: 1, noRefs: true })],
    ['YAML that starts with a brace', dump(list, { flowLevel: 0, noRefs: true })],
    ['YAML that starts with a brace and a comment', asJson(list).replace('{', '{ # saved')],
    ['YAML that is JSON but for its last line', `${asJson(list)}--- # the end\n`],
    ['YAML that is JSON but for a last comma', asJson(list).replace(/\n}\n$/, ',\n}\n')],
  ])('reads the same as %s', async (_, content) => {
    const { kinds, text } = await reprinted(content);
    expect(kinds).toEqual(['Pod', 'Pod']);
    expect(loadAll(text)).toEqual([list]);
  });

  test("may hold several documents, empty lists, and the API's own lists, whose items have no kind", async () => {
    const documents = [plain, listOf([]), { kind: 'ServiceList', apiVersion: 'v1', items: [{ metadata: {} }] }, plain];
    const yaml = await reprinted(`---\n${documents.map(asYaml).join('---\n')}---\n`);
    expect([yaml.kinds, loadAll(yaml.text)]).toEqual([['Pod', 'Service', 'Pod'], documents]);
    expect(await reprinted(documents.map(asJson).join(''))).toEqual({
      kinds: yaml.kinds,
      text: documents.map(asJson).join(''),
    });
  });

  test.each([
    [' \n', 'it is empty'],
    ['{\n"kind": "Pod" "apiVersion": "v1"}', 'line 2: not valid JSON'],
    ['{kind: Pod,\napiVersion: [v1}', 'line 2: not valid YAML'],
    ['{\n"items": [', 'line 2: not valid JSON: it ends early'],
    ['{"items": [\n5]}', 'line 2: expected a Kubernetes object'],
    ['items:\n- {apiVersion: v1, kind: Pod}\n- a: [\n', 'line 4: not valid YAML'],
    ['NAME   READY\ntill   1/1\n', 'line 1: expected a Kubernetes object'],
    ['metadata: {}\n', 'line 1: the object has no apiVersion and kind'],
    [Buffer.from('kind: Pod\nnote: caf\xe9\n', 'latin1'), 'line 2: it is neither UTF-8 nor UTF-16'],
  ])('that holds %j is refused with its place', async (content, message) => {
    await expect(reprinted(content)).rejects.toThrow(message);
  });
});
