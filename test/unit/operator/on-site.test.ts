import { appendFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { eventTable } from '../../../src/cli/onsite/print.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { eventsIn } from '../../../src/onsite/events.ts';
import { livePods, statusWord } from '../../../src/onsite/live-pods.ts';
import { type LogOptions, readLog } from '../../../src/onsite/logs.ts';
import { risksIn, whyFinal } from '../../../src/onsite/restart.ts';
import { Witness } from '../../../src/onsite/witness.ts';
import { tempDir } from '../../support/scratch.ts';

const metadata = { namespace: 'shop', name: 'till', uid: 'u' };
const run = (id: string, state: string, more = {}): any => ({ id, name: 'main', attempt: 0, state, ...more });
const found = (runs: any[], more = {}): any => ({ ...metadata, annotations: {}, up: true, ips: [], runs, ...more });
const told = (id: string, state: object, ready = false) => ({ name: 'main', containerID: `cri://${id}`, state, ready });
const listed = (status: object, spec = {}): any => ({
  metadata,
  spec: { restartPolicy: 'Always', containers: [{ name: 'main' }], ...spec },
  status,
});

describe('a live pod', () => {
  const backingOff = { waiting: { reason: 'CrashLoopBackOff' } };
  const failed = run('a', 'exited', { reason: 'Error', exitCode: 3 });
  const done = run('a', 'exited', { reason: 'Completed', exitCode: 0 });
  const init = { initContainers: [{ name: 'first' }] };

  test.each<[string, any, any[], object, string]>([
    ['is ready', told('a', { running: {} }, true), [run('a', 'running')], {}, 'Running Running true'],
    [
      'was ready in an earlier run',
      told('a', { running: {} }, true),
      [run('b', 'running')],
      {},
      'Running Running false',
    ],
    ['has ended since its report', told('a', { running: {} }, true), [failed], {}, 'Error Running false'],
    ['is held back', told('a', backingOff), [failed], {}, 'CrashLoopBackOff Running false'],
    ['runs again', told('a', backingOff), [run('b', 'running'), failed], {}, 'Running Running false'],
    ['has not come back from a reboot', told('a', { running: {} }, true), [], {}, 'ContainerCreating Pending false'],
    ['has done its work', undefined, [done], { restartPolicy: 'OnFailure' }, 'Completed Succeeded false'],
    ['has failed for good', undefined, [failed], { restartPolicy: 'Never' }, 'Error Failed false'],
    ['is being prepared', undefined, [run('i', 'running', { name: 'first' })], init, 'Init:0/1 Pending false'],
    ['cannot be prepared', undefined, [{ ...failed, name: 'first' }], init, 'Init:Error Pending false'],
  ])('that %s', (_, report, runs, spec, expected) => {
    const status = { phase: 'Running', containerStatuses: report && [report] };
    const [{ pod }] = livePods([listed(status, spec)], [found(runs)], true);
    expect(`${statusWord(pod)} ${pod.status!.phase} ${pod.status!.containerStatuses![0].ready}`).toBe(expected);
  });

  test('is shown once if it is static, and not at all once it has been deleted', () => {
    const mirror = listed({});
    mirror.metadata = { ...metadata, uid: 'mirror', annotations: { 'kubernetes.io/config.mirror': 'u' } };
    const running = [run('a', 'running')];
    const deleted = found([done], { name: 'gone', uid: 'gone', up: false });
    const seen = (uid: string) => livePods([mirror], [found(running, { uid }), deleted], true);
    expect(seen('u')).toMatchObject([{ runs: running, reported: true }]);
    expect(seen('edited')).toMatchObject([{ runs: running, reported: false }]);
  });
});

test('a restart is refused for what outlasts the sandbox, and not for the network plugin', () => {
  expect(whyFinal(listed({}, { restartPolicy: 'OnFailure' }), [])).toContain('OnFailure');
  const once = listed({}, { containers: [{ name: 'main', restartPolicy: 'Never' }] });
  expect(whyFinal(once, [run('a', 'running')])).toContain('Never');
  const verdict: any = {
    obstacles: [
      { reason: 'network-plugin', pod: 'shop/till', why: 'no address' },
      { reason: 'pull-always', pod: 'shop/till', why: 'no registry' },
      { reason: 'uncached', pod: 'shop/other', why: 'no Secret' },
    ],
    clients: [{ client: 'shop/till', why: 'it must write' }],
  };
  expect(risksIn(verdict, listed({}))).toEqual(['no registry', expect.stringContaining('it must write')]);
});

describe('a log', () => {
  const entry = (second: number, text: string, tag = 'F') => `2027-01-01T00:00:0${second}.5Z stdout ${tag} ${text}\n`;
  const file = (content: string) => {
    const path = join(tempDir('log'), '0.log');
    writeFileSync(path, content);
    return path;
  };
  const read = async (path: string, options: LogOptions = {}) =>
    Buffer.concat(await Array.fromAsync(readLog(path, options))).toString();

  test('has its long lines joined, and can be cut by lines or by time', async () => {
    const long = 'é'.repeat(200_000);
    const path = file(`${entry(1, long, 'P')}${entry(2, ' end')}${entry(3, '')}${entry(4, 'a\rb')}2027-01-01T`);
    expect(await read(path)).toBe(`${long} end\n\na\rb\n`);
    expect(await read(path, { tail: 9 })).toBe(await read(path));
    expect(await read(path, { tail: 2 })).toBe('\na\rb\n');
    expect(await read(path, { tail: 0 })).toBe('');
    const since = Date.parse('2027-01-01T00:00:04Z');
    expect(await read(path, { since, timestamps: true })).toBe('2027-01-01T00:00:04.5Z a\rb\n');
  });

  test('is followed through a rotation to its last line', async () => {
    const path = file(entry(1, 'one'));
    const steps = [
      () => {
        renameSync(path, `${path}.old`);
        appendFileSync(`${path}.old`, entry(2, 'two'));
        writeFileSync(path, entry(3, 'three'));
      },
      () => appendFileSync(path, entry(4, 'four')),
    ];
    const isRunning = async () => {
      steps.shift()!();
      return steps.length > 0;
    };
    expect(await read(path, { isRunning })).toBe('one\ntwo\nthree\nfour\n');
  });
});

describe('the hub', () => {
  let now = 0;
  const witness = new Witness({ now: () => now, date: () => now });
  const send = (method: string, path: string, json: unknown, status: number, caller?: any) =>
    witness.stage(async () => ({ status, headers: {}, body: Buffer.alloc(0) }))({
      ...ownRequest(method, path, { json, caller, signal: new AbortController().signal }),
      agent: 'kubelet',
    });
  const pod = { kind: 'token', authorization: 'Bearer a' };

  test("keeps kubelet's report until it is delivered or kubelet drops it, and takes none from a pod", async () => {
    const till = '/api/v1/namespaces/shop/pods/till';
    const report = { status: { phase: 'Failed' } };
    await send('PATCH', `${till}/status`, report, 503, pod);
    expect(witness.missedReport('shop/till')).toBeUndefined();
    await send('PATCH', `${till}/status`, report, 503);
    await send('GET', till, undefined, 200);
    expect(witness.missedReport('shop/till')).toEqual(report);
    now += 3000;
    expect(witness.missedReport('shop/till')).toBeUndefined();
    await send('PATCH', `${till}/status`, report, 200);
    expect(witness.missedReport('shop/till')).toBeUndefined();
  });

  test("shows an Event once with its repeats, and keeps the node's through a pod's flood", async () => {
    const [core, newer] = ['/api/v1', '/apis/events.k8s.io/v1'].map((group) => `${group}/namespaces/shop/events`);
    await send('POST', core, { metadata: { name: 'till.1' }, reason: 'BackOff', count: 1 }, 201);
    await send('PATCH', `${core}/till.1`, { count: 7 }, 200);
    for (let i = 0; i < 500; i++) {
      await send('POST', newer, { metadata: { name: `e${i}` }, regarding: metadata, note: 'x'.repeat(999) }, 201, pod);
    }
    await send('POST', newer, { metadata: { name: 'refused' } }, 403, pod);
    const recent = witness.recentEvents();
    const events = eventsIn({ recent, queued: [recent[1]] });
    expect(events.length).toBeLessThan(200);
    expect(events[0]).toMatchObject({
      reason: 'BackOff',
      count: 7,
      metadata: { annotations: { 'outpost/queued': 'true' } },
    });
    expect(events.at(-1)).toMatchObject({
      metadata: { name: 'e499' },
      involvedObject: metadata,
      message: 'x'.repeat(999),
    });
  });

  const odd = { toString: 0 };
  test.each<[string, object]>([
    ['a time that is no text', { lastTimestamp: odd, series: { lastObservedTime: odd, count: odd } }],
    ['fields of the wrong types', { message: odd, reason: odd, count: odd, involvedObject: { kind: odd, name: [] } }],
    ['a very long reason', { reason: 'x'.repeat(7000) }],
    ...['..', 'a/b', '%', '?', '\ud800'].map((name): [string, object] => [
      `the name ${JSON.stringify(name)}`,
      { metadata: { name } },
    ]),
  ])("a pod's Event with %s neither fails nor spoils the table of the others", async (_, fields) => {
    const core = '/api/v1/namespaces/odd/events';
    await send('POST', core, { metadata: { name: 'odd' }, ...fields }, 201, pod);
    await send('POST', core, { metadata: { name: 'till.2' }, reason: 'Pulled' }, 201);
    const table = eventTable(eventsIn({ recent: witness.recentEvents(), queued: [] }), undefined);
    expect(table).toMatch(/^odd .* Pulled .{1,300}$/m);
  });
});
