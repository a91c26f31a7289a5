import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { builtInFilters } from '../../../filters/index.ts';
import { resolveSettings } from '../../../src/cli/settings/flags.ts';
import { settingsTable } from '../../../src/cli/settings/index.ts';
import { selectFilters } from '../../../src/filtering/selection.ts';
import { projectRoot, tempDir } from '../../support/scratch.ts';

const names = builtInFilters.map(({ name }) => name);
const calico = ['calicoconfig', 'calicoaddresses'];

async function select(flags: Record<string, string> = {}, yaml?: string) {
  const file = yaml && join(tempDir(), 'outpost.yaml');
  if (file) writeFileSync(file, yaml);
  const texts = Object.fromEntries(Object.entries(flags).map(([key, value]) => [key, [value]]));
  return selectFilters(builtInFilters, await resolveSettings(settingsTable, texts, file));
}

const off = async (flags: Record<string, string>) =>
  (await select({ networkPlugin: 'calico', ...flags }))
    .filter(({ enabled }) => !enabled)
    .map(({ filter }) => filter.name);

test('every file in filters/ has its place in the order', () => {
  const files = readdirSync(join(projectRoot, 'filters')).map((file) => file.replace('.ts', ''));
  expect([...names, 'index'].sort()).toEqual(files.sort());
});

test.each([
  [{}, []],
  [{ networkPlugin: 'none' }, calico],
  [{ tlsCertFile: 'hub.pem' }, ['forwardkubesvctraffic']],
  [{ servingCert: 'cluster' }, []],
  [{ servingCert: 'cluster', disabledResourceFilters: 'rootca,ServiceEnvUpdater' }, ['serviceenv', 'rootca']],
  [{ tlsCertFile: 'hub.pem', enabledResourceFilters: 'forwardkubesvctraffic' }, []],
  [
    { workingMode: 'cloud', servingCert: 'cluster' },
    ['discardcloudservice', 'forwardkubesvctraffic', 'serviceenv', 'siteendpoints', ...calico],
  ],
  [
    { workingMode: 'cloud', enabledResourceFilters: 'serviceenv,discardcloudservice' },
    ['forwardkubesvctraffic', 'siteendpoints', ...calico],
  ],
  [{ disabledResourceFilters: 'masterservice' }, ['masterservice', 'inclusterconfig']],
  [{ enableResourceFilter: 'false', enabledResourceFilters: 'serviceenv' }, names],
])('%j leaves off %j', async (flags, expected) => {
  expect(await off(flags)).toEqual(expected);
});

test.each([
  [
    { disabledResourceFilters: 'nope' },
    `--disabled-resource-filters: there is no filter "nope"; the filters are ${names.join(', ')}`,
  ],
  [{ enabledResourceFilters: 'serviceenv', disabledResourceFilters: 'serviceenvupdater' }, 'serviceenv is in both'],
  [{ disabledResourceFilters: 'rootca' }, 'masterservice cannot run like this: it sends pods to the hub'],
  [{ disabledResourceFilters: 'rootca,masterservice' }, 'serviceenv cannot run like this'],
  [
    { enabledResourceFilters: 'forwardkubesvctraffic', disabledResourceFilters: 'rootca,masterservice,serviceenv' },
    'forwardkubesvctraffic cannot run like this',
  ],
  [{ enabledResourceFilters: 'calicoconfig' }, 'calicoconfig cannot run like this: it needs --network-plugin=calico'],
  [{ hostNetworkServiceAddr: 'fd00::1:443' }, '--host-network-service-addr: "fd00::1:443" is not HOST:PORT'],
])('%j is refused', async (flags, message) => {
  await expect(select(flags)).rejects.toMatchObject({
    name: 'SettingError',
    message: expect.stringContaining(message),
  });
});

describe('rules', () => {
  const rule = (...lines: string[]) =>
    ['filter-rules:', '  - name: mine', ...lines.map((it) => `    ${it}`)].join('\n');
  const start = ['resource: services', 'agents: [kube-proxy]'];

  test('take their places among the built-in filters, in the order of the file', async () => {
    const one = (name: string, place = '') => `  - {name: ${name}, resource: pods, agents: [a], hide: true, ${place}}`;
    const rules = [one('z'), one('b', 'after: rootca'), one('c', 'after: rootca'), one('a', 'before: rootca')];
    const order = (await select({}, ['filter-rules:', ...rules].join('\n'))).map(({ filter }) => filter.name);
    expect(order.slice(-9)).toEqual(['a', 'rootca', 'b', 'c', 'localendpoints', 'siteendpoints', ...calico, 'z']);
  });

  test('read the same with a BOM, CRLF and other spellings', async () => {
    const clean = rule('resource: services', 'agents: [a, b]', 'labelSelector: x=y', 'hide: true');
    const saved = `\ufeff${rule('Resource: Services', 'agents: A, b # both', 'label-selector: x=y', 'hide: True')}`;
    const [one, other] = await Promise.all([clean, saved.replaceAll('\n', '\r\n')].map((yaml) => select({}, yaml)));
    for (const selection of [one, other]) {
      expect(selection.at(-1)).toMatchObject({ filter: { resources: ['services'] }, agents: ['a', 'b'] });
      expect(selection.at(-1)!.source).toContain('"labelSelector":"x=y"');
    }
  });

  test.each([
    [rule(...start), 2, 'needs either patch or "hide: true"'],
    [rule(...start, 'hide: true', 'selector: a=b'), 6, '"selector" is not one of'],
    [rule('agents: [a]', 'resource: deployments', 'hide: true'), 4, 'resource must be one resource, in the plural'],
    [rule('agents: [a]', 'resource: deployments.v1.apps', 'hide: true'), 4, 'with its group and no version'],
    [rule('resource: pods', 'hide: true'), 2, 'agents must be a list'],
    [rule(...start, 'hide: true', 'label-selector: a in b'), 6, 'labelSelector: the selector has "b"'],
    [rule(...start, 'patch:', '  - {op: remove, path: /a}', '  - {op: delete, path: /a}'), 7, 'op must be one of'],
    [rule(...start, 'patch:', '  - op: remove', '    path: spec.type'), 7, 'path must be a JSON Pointer'],
    [rule(...start, 'patch:', '  - {op: add, path: /a}'), 6, 'value must be given'],
    [rule(...start, 'hide: true', 'after: nope'), 2, 'there is no filter "nope"'],
    [rule(...start, 'hide: true').replace('mine', 'rootca'), 2, 'there is already a filter named rootca'],
    ['filter-agents:\n  rootca: [a]\n  serviceenv: {a: b}', 3, 'expected lines of'],
  ])('a mistake is reported with its line: %#', async (yaml, line, message) => {
    const error = await select({}, yaml).catch((it) => it);
    expect(error.name).toBe('SettingError');
    expect(error.message).toContain(`outpost.yaml:${line}: `);
    expect(error.message).toContain(message);
  });
});
