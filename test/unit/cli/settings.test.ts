import { readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { Command } from 'commander';
import { addSettings, fromGoSyntax } from '../../../src/cli/settings/flags.ts';
import { settingsTable } from '../../../src/cli/settings/index.ts';
import { duration, list, path, port, size, structured, text, toggle } from '../../../src/cli/settings/kinds.ts';
import { settingsPage } from '../../../src/cli/settings/reference.ts';
import { outpost, projectRoot, tempDir } from '../../support/index.ts';

const table = {
  nodeName: text(''),
  proxyPort: port('', 10261),
  enableIt: toggle('', false),
  agents: list('', 'a,b'),
  keyFile: path(''),
  timeout: duration('', '10s'),
  maxSize: size('', '1Ki'),
  rules: structured('', [], (_value, place) => [place(), place(1), place(1, 'patch', 1, 'op'), place(1, 'absent')]),
};

function fileOf(content: string | Buffer) {
  const file = join(tempDir(), 'outpost.yaml');
  writeFileSync(file, content);
  return file;
}

async function read(...args: string[]) {
  const command = new Command().exitOverride().argument('[file]');
  const settings = addSettings(command, table);
  command.parse(fromGoSyntax(command, args), { from: 'user' });
  return { ...(await settings()), args: command.args };
}

describe('flags', () => {
  test.each<[string, object]>([
    [
      'x',
      { nodeName: undefined, proxyPort: 10261, enableIt: false, agents: ['a', 'b'], timeout: 10_000, maxSize: 1024 },
    ],
    ['--enable-it pods.json', { enableIt: true, args: ['pods.json'] }],
    ['--enable-it --enable-it=False', { enableIt: false }],
    ['-enable_it pods_1.json --node_name=a_b', { enableIt: true, nodeName: 'a_b', args: ['pods_1.json'] }],
    ['--enable-it false', { enableIt: false }],
    ['--agents=x,y --agents z', { agents: ['x', 'y', 'z'] }],
    ['--agents= --proxy-port=', { agents: [], proxyPort: 10261 }],
    ['--proxy-port=1 --proxy-port 2', { proxyPort: 2 }],
    ['--timeout=1h30m0.5s --max-size=1.5G', { timeout: 5_400_500, maxSize: 1.5e9 }],
  ])('%s', async (line, expected) => expect(await read(...line.split(' '))).toMatchObject(expected));

  test.each(['--proxy-port=70000', '--timeout=10', '--timeout=-1s', '--max-size=big', '--enable-it=maybe'])(
    '%s is refused with its name and value',
    (flag) => expect(read(flag)).rejects.toThrow(`${flag.replace('=', ': "')}" is not`),
  );
});

test.each([
  '-v=2',
  '-v 2',
  '-v2',
  '--v 2',
  '--v=2 --access-server-through-hub --enable-coordinator=true --coordinator-server-addr=https://coordinator:443',
  '--coordinator-storage-addr=https://etcd:2379 --coordinator-storage-prefix /registry --leader-elect -v=2',
  '--leader-elect-lease-duration=15s --leader-elect-renew-deadline=10s --leader-elect-retry-period=2s -v=2',
  '--leader-elect-resource-lock=leases --leader-elect-resource-name=a --leader-elect-resource-namespace=b -v=2',
  '--logtostderr -v=2 --alsologtostderr=false --log_dir=/var/log --log-file=a --log_file_max_size 100 --one_output',
  '-logtostderr=true -v=2 --add_dir_header --skip_headers --skip-log-headers --stderrthreshold=INFO --vmodule=a=4',
  '--log_backtrace_at=:0 --log-flush-frequency=5s -v=2',
])("Yurthub's and klog's %s is accepted", async (line) => {
  const command = new Command().exitOverride();
  const settings = addSettings(command, settingsTable);
  command.parse(fromGoSyntax(command, line.split(' ')), { from: 'user' });
  expect((await settings()).v).toBe(2);
});

describe('the settings file', () => {
  test('gives way to flags, keeps text as written, and resolves paths from its own directory', async () => {
    const file = fileOf('node-name: 0123\nproxy-port: 1\nagents: [x, "y,z"]\nkey-file: key\ntimeout:\n');
    expect(await read('--config', file, '--proxy-port=2')).toMatchObject({
      nodeName: '0123',
      proxyPort: 2,
      agents: ['x', 'y', 'z'],
      keyFile: join(dirname(file), 'key'),
      timeout: 10_000,
    });
  });

  test.each([
    '\uFEFF# mine\r\n---\r\nproxyPort: "7" # why\r\nEnable_It: Yes\r\nagents: []\r\n',
    '{"proxy-port": 7, "enable-it": true, "agents": ""}',
  ])('reads %j like a clean one', async (content) => {
    expect(await read('--config', fileOf(content))).toMatchObject({ proxyPort: 7, enableIt: true, agents: [] });
  });

  test('may hold nothing but comments', async () => {
    expect((await read('--config', fileOf('# nothing yet\n'))).proxyPort).toBe(10261);
  });

  test('tells a structured setting the line of each part', async () => {
    const file = fileOf(
      'agents: [a]\nrules:\n  - name: one\n  - name: two\n    patch:\n      - {op: a}\n      - op: b\n',
    );
    expect((await read('--config', file)).rules).toEqual([2, 4, 7, 4].map((line) => `${file}:${line}`));
  });

  test.each([
    ['\nproxy-prot: 1', ':2: there is no setting "proxy-prot"'],
    ['\n\nproxy-port: x', ':3: proxy-port: "x" is not'],
    ['proxy-port: [1]', ':1: proxy-port: expected one plain value'],
    ['proxy-port: 1\nproxyPort: 2', ':2: proxy-port is set twice'],
    ['agents: [a\nnode-name: b', /\.yaml:2: /],
    ['--proxy-port=1', 'expected lines of "name: value"'],
    ['agents: a\n---\nagents: b', 'more than one YAML document'],
  ])('%j is refused with its place', (content, message) =>
    expect(read('--config', fileOf(content))).rejects.toThrow(message),
  );
});

test.each([
  ['--join-tokn=abcdef.0123456789abcdef', "unknown option '--join-tokn'"],
  ['serve --config=/nonexistent.yaml', '--config /nonexistent.yaml'],
  ['serve --config=/\u001b[2J\u009b', '--config /?[2J?'],
  ['--working-mode=local', '--working-mode=local'],
  ['--host-control-plane-address=127.0.0.1:1', '--host-control-plane-address'],
  ['--serve-port=10261', 'must differ'],
  ['--enable-dummy-if=false --bind-proxy-address=0.0.0.0', '--bind-proxy-address'],
  ['serve', '--kubeconfig'],
])('outpost %s exits with 2 and one line', async (line, named) => {
  const { code, stderr } = await outpost(line.split(' '));
  expect([code, stderr.split('\n')]).toEqual([2, [expect.stringContaining(named), '']]);
});

test('the help lists the settings, and the filters by name', async () => {
  const { code, stdout } = await outpost(['serve', '--help']);
  expect([code, stdout]).toEqual([0, expect.stringMatching(/--proxy-port.*default:\s+10261.*masterservice/s)]);
});

test('docs/settings.md is what `npm run docs` makes of the table', () => {
  expect(readFileSync(join(projectRoot, 'docs/settings.md'), 'utf8')).toBe(settingsPage());
});
