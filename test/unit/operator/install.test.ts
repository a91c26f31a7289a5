import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { load } from 'js-yaml';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { readSettingsFile } from '../../../src/cli/settings/file.ts';
import { settingsTable } from '../../../src/cli/settings/index.ts';
import { Changes } from '../../../src/install/changes.ts';
import { findKubelet } from '../../../src/install/kubelet.ts';
import { replacedByKubelet } from '../../../src/install/pods.ts';
import { summaryOf, withSettings } from '../../../src/install/settings-file.ts';
import { environmentFile, hubUnit, kubeletDropIn } from '../../../src/install/units.ts';
import { projectRoot, run, tempDir } from '../../support/index.ts';

const shipped = (name: string) => readFileSync(join(projectRoot, 'config', name), 'utf8');
const hubFlags = '--kubeconfig=/etc/outpost/kubelet.conf --bootstrap-kubeconfig=';

function saved(text: string, name = 'file') {
  const path = join(tempDir(), name);
  writeFileSync(path, text);
  return path;
}

/** A directory laid out like /proc. */
function procWith(...processes: { args: string[]; uid?: number; cgroup?: string; env?: string[]; ns?: string }[]) {
  const proc = tempDir('proc');
  const self = { args: ['node'] };
  for (const [i, given] of [self, ...processes].entries()) {
    const { args, uid = 0, cgroup = '/', env = [], ns = 'pid:[1]' } = given as (typeof processes)[number];
    const dir = join(proc, i === 0 ? 'self' : String(i));
    mkdirSync(join(dir, 'ns'), { recursive: true });
    symlinkSync(ns, join(dir, 'ns/pid'));
    symlinkSync('/srv', join(dir, 'cwd'));
    const status = `Name:\t${args[0].split('/').at(-1)}\nState:\tS\nUid:\t${uid}\t${uid}\n`;
    const files = { status, cgroup: `0::${cgroup}\n`, cmdline: args.join('\0'), environ: env.join('\0') };
    for (const [name, text] of Object.entries(files)) writeFileSync(join(dir, name), text);
  }
  return proc;
}

describe('finding kubelet', () => {
  test('reads its flags in every spelling, its configuration and drop-ins, its unit and its proxy settings', () => {
    const dropIns = tempDir();
    writeFileSync(join(dropIns, '10-runtime.conf'), 'containerRuntimeEndpoint: unix:///run/crio/crio.sock\r\n');
    const args = ['/opt/bin/kubelet', '--kubeconfig=/first', '--kubeconfig', 'my node.conf', '--root_dir=/data/k'];
    const config = ['--config', saved('containerRuntimeEndpoint: other'), `--config-dir=${dropIns}`];
    const proc = procWith({
      args: [...args, ...config, '--hostname-override=Edge-1', '--bootstrap-kubeconfig=/b', ...hubFlags.split(' ')],
      cgroup: '/runtime.slice/kube-agent.service',
      env: ['https_proxy=http://a:b=c@proxy:3128', 'AWS_REGION=eu-west-1', 'INVOCATION_ID=1'],
    });
    expect(findKubelet(proc)).toEqual({
      pid: 1,
      unit: 'kube-agent.service',
      kubeconfig: '/etc/outpost/kubelet.conf',
      ownKubeconfig: '/srv/my node.conf',
      ownBootstrapKubeconfig: '/b',
      bootstraps: false,
      hostnameOverride: 'edge-1',
      rootDir: '/data/k',
      runtimeEndpoint: 'unix:///run/crio/crio.sock',
      environment: { https_proxy: 'http://a:b=c@proxy:3128', AWS_REGION: 'eu-west-1' },
    });
  });

  test("takes no pod's, container's or user's program for it", () => {
    const args = ['kubelet', '--kubeconfig=/tmp/theirs'];
    const others = [
      { args, uid: 1000 },
      { args, cgroup: '/kubepods.slice/pod1' },
      { args: ['k3s'], ns: 'pid:[2]' },
    ];
    expect(() => findKubelet(procWith(...others))).toThrow('kubelet is not running');
    expect(findKubelet(procWith(...others, { args: ['kubelet'] })).pid).toBe(4);
  });
});

describe("kubelet's drop-in", () => {
  test.each([
    ['the unit', '[Service]\nExecStart=/bin/kubelet --kubeconfig=/k\n', '/bin/kubelet --kubeconfig=/k'],
    [
      'a drop-in and an environment file',
      '[Service]\nExecStart=/bin/kubelet\n\n# /etc/10.conf\n[Service]\nExecStart=\nExecStart=/bin/kubelet $ARGS\n',
      '/bin/kubelet $ARGS',
    ],
    [
      'continued lines with comments and CRLF',
      '[Service]\r\nExecStartPre=/bin/true\r\n ExecStart = "/my bin/kubelet" \\\r\n# --v=9 \\\r\n   --node-labels=a=%H\r\n#ExecStart=no\r\n',
      '"/my bin/kubelet" --node-labels=a=%H',
    ],
  ])('repeats a command that comes from %s, and is the same when written again', (_, unit, command) => {
    const dropIn = kubeletDropIn(unit);
    expect(dropIn).toContain(`\nExecStart=\nExecStart=${command} $OUTPOST_KUBELET_ARGS\n`);
    expect(kubeletDropIn(`${unit}\nExecStart=${command} ${hubFlags}\n`)).toBe(dropIn);
    expect(kubeletDropIn(`${unit}\n${dropIn}`)).toBe(dropIn);
  });
});

describe("the hub's unit", () => {
  const template = shipped('outpost.service');

  test('is the shipped one by default', () => {
    expect(hubUnit(template, '/var/lib/outpost', 'kubelet.service')).toBe(template);
  });

  test('keeps a path with spaces, quotes, % and $ as it is, and takes no line break', () => {
    const unit = hubUnit(template, '/a "b" 5%n $&', 'k.service');
    expect(unit).toContain('mkdir -p -m 0700 "/a \\"b\\" 5%%n $$&"\n');
    expect(unit).toContain('ReadWritePaths="-/a \\"b\\" 5%%n $&"\n');
    expect(() => hubUnit(template, '/a\nExecStart=/bin/x', 'k.service')).toThrow('control character');
  });

  test("gets kubelet's variables unchanged", async () => {
    const value = 'http://u:p"\\$HOME`x`\'@proxy';
    const file = saved(environmentFile({ HTTPS_PROXY: value }));
    // systemd reads a value in double quotes as the shell does.
    expect(await run(['sh', '-c', '. "$0"; printf %s "$HTTPS_PROXY"', file])).toBe(value);
  });
});

describe('the settings file', () => {
  test('as shipped sets nothing, and each of its examples is a valid setting', () => {
    const text = shipped('outpost.yaml');
    expect(readSettingsFile(saved(text), settingsTable)).toEqual({});
    const examples = readSettingsFile(saved(text.replace(/^# (?=[a-z-]+: )/gm, '')), settingsTable);
    expect(Object.keys(examples).length).toBeGreaterThan(15);
  });

  test('keeps its comments and other keys when one is set', () => {
    const before = '\uFEFF# Shop 12\r\ncacheAgents:\r\n- a\r\n# old\r\n- b\r\n\r\n# Loud.\r\nv: 4\r\n# root-dir: /x';
    expect(withSettings(before, { 'cache-agents': ['*'], 'root-dir': '/y z', 'node-name': '0123' })).toBe(
      "# Shop 12\ncache-agents: ['*']\n\n# Loud.\nv: 4\nroot-dir: /y z\nnode-name: '0123'\n",
    );
    expect(withSettings(before, {})).toBe(before);
    expect(() => withSettings('{"v": 4}', { kubeconfig: '/k' })).toThrow('set kubeconfig in it');
  });

  test('takes any text as a value, twice over', async () => {
    const text = fc.string({ unit: fc.constantFrom(...'a #:$&-\n\'"') });
    const property = fc.property(text, text, (first, second) => {
      const edited = withSettings(withSettings('kubeconfig: x\nv: 1\n', { kubeconfig: first }), { kubeconfig: second });
      expect(load(edited)).toEqual({ kubeconfig: second, v: 1 });
    });
    await fc.assert(property, { seed: 1 });
  });

  test('is shown without its comments or a bootstrap token', () => {
    expect(summaryOf('# a\n\njoin-token: abcdef.0123456789abcdef\n')).toBe('join-token: abcdef.(hidden)\n');
  });
});

test('before 1.31 kubelet restarts a container whose variables change', async () => {
  const running = [{ podUid: 'u', name: 'app' }] as any;
  const view = (kubeletVersion: string, value: string): any => ({
    node: async () => ({ status: { nodeInfo: { kubeletVersion } } }),
    pods: async () => new Map([['u', { spec: { containers: [{ name: 'app', env: [{ name: 'HOST', value }] }] } }]]),
  });
  const before = await view('', 'a').pods();
  expect(await replacedByKubelet(running, before, view('v1.30.4-eks', 'b'))).toEqual(running);
  expect(await replacedByKubelet(running, before, view('v1.30.4', 'a'))).toEqual([]);
  expect(await replacedByKubelet(running, before, view('v1.31.0', 'b'))).toEqual([]);
});

test('a rollback goes on past a step that fails, and says so', async () => {
  const file = saved('before');
  const changes = new Changes({
    dryRun: false,
    timeout: 1,
    clock: SYSTEM_CLOCK,
    signal: new AbortController().signal,
    print() {},
  });
  const work = async () => {
    await changes.setFile(file, 'after');
    changes.onRollback(() => Promise.reject(new Error('stuck')));
    throw new Error('broken');
  };
  await expect(changes.allOrNothing(work)).rejects.toThrow('broken. The rollback failed in part: stuck');
  expect(readFileSync(file, 'utf8')).toBe('before');
});
