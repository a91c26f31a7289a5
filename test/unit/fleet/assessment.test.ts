import { describe, expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { Notifier } from '../../../src/base/notifier.ts';
import { fleetTable } from '../../../src/cli/fleet.ts';
import { LastOutage } from '../../../src/doctor/last-outage.ts';
import { assess, type PodTolerations, worstFirst } from '../../../src/fleet/assessment.ts';
import { parseHubReport } from '../../../src/fleet/hub-report.ts';
import { fleetMetrics } from '../../../src/fleet/metrics.ts';
import { factsOf } from '../../../src/fleet/node-facts.ts';
import { formatMetrics } from '../../../src/server/metrics.ts';
import { type Shop, shopNode, tolerating } from '../../support/fleet.ts';

const NOW = Date.parse('2027-01-09T12:00:00Z');
const judge = (shop: Shop, pods?: PodTolerations, name = 'edge') =>
  assess(name, factsOf(shopNode(name, shop, NOW)), pods, NOW);

describe("a hub's report", () => {
  const first = { version: '0.1.0', offlineReboot: 'blocked', reasons: ['pull-always'] };

  test.each([first, { ...first, since: '2027-01-04T09:12:40Z' }])('is read as an older hub wrote it: %j', (report) => {
    expect(parseHubReport(JSON.stringify(report))).toEqual(report);
    expect(judge({ report: JSON.stringify(report) }).problems).toEqual(['reboot-blocked']);
  });

  test("keeps a newer hub's reasons, except in metrics", async () => {
    const node = judge({ report: { reasons: ['new-one', 'new-two'], novelty: 1, disk: 'novel' } });
    expect(node.hub).toMatchObject({ reasons: ['new-one', 'new-two'], disk: undefined });
    expect((await formatMetrics(fleetMetrics([node]))).match(/reason=".*"/g)).toEqual(['reason="other"']);
  });

  test.each([
    ...['', 'null', '7', '[]', '{}', '{"version":'],
    ...[
      { version: 'a"} 1\nup 0' },
      { version: 1 },
      { offlineReboot: 'maybe' },
      { reasons: 'all' },
      { more: 'x'.repeat(5000) },
    ].map((change) => JSON.stringify({ ...first, ...change })),
  ])('is unreadable without a usable verdict (%#)', (report) => {
    expect(judge({ report })).toMatchObject({ level: 'warn', problems: ['report-unreadable'], hub: undefined });
  });

  test('brings none of its odd text to the terminal, the JSON or the metrics', async () => {
    const odd = '\u001b[2J\u009b\u202e"\nODD';
    const report = {
      reasons: [odd, {}],
      since: odd,
      certificateExpires: '2027-99-99T00:00:00Z',
      disk: odd,
      lastOutage: { from: odd },
    };
    const node = judge({ report });
    expect(node.hub).toEqual({ version: '0.1.0', offlineReboot: 'ready', reasons: ['other'] });
    expect(fleetTable([node], NOW, true) + (await formatMetrics(fleetMetrics([node])))).not.toMatch(/ODD|NaN/);
  });
});

describe('the time left before eviction', () => {
  test("is that of the least tolerant pod, whatever the Node's autonomy asks", () => {
    const { eviction, problems } = judge({ silentFor: 100, autonomy: '0' }, [
      tolerating(),
      tolerating(300),
      tolerating(900),
    ]);
    expect(eviction).toEqual({ state: 'counting', at: '2027-01-09T12:03:20Z', secondsLeft: 200 });
    expect(problems).toEqual(['evicting', 'offline']);
  });

  test.each<[object, Shop, PodTolerations]>([
    [{ state: 'not-started' }, {}, [tolerating(1)]],
    [{ state: 'never' }, { silentFor: 100 }, [tolerating(), tolerating(2 ** 63)]],
    [{ state: 'no-pods' }, { silentFor: 100 }, []],
    [{ state: 'unknown' }, { silentFor: 100 }, undefined],
    [{ secondsLeft: 0 }, { silentFor: 100 }, [[]]],
    [{ secondsLeft: 300 }, { silentFor: -8e12 }, [tolerating(300)]],
  ])('can be %j', (eviction, shop, pods) => {
    expect(judge(shop, pods).eviction).toMatchObject(eviction);
  });
});

test('nodes sort by their worst problem, and then by the time that they have left', () => {
  const expected = [
    judge({ silentFor: 200 }, [tolerating(300)], 'z'),
    judge({ report: { certificateExpires: '2027-01-01T00:00:00Z' } }, [], 'y'),
    judge({ report: { disk: 'failing' } }, [], 'x'),
    judge({ report: { offlineReboot: 'blocked' } }, [], 'w'),
    judge({ silentFor: 200 }, [tolerating(7200)], 'v'),
    judge({ silentFor: 200 }, [tolerating(9000)], 'u'),
    judge({ silentFor: 200 }, [tolerating()], 't'),
    judge({ report: null }, [], 's'),
    judge({}, [], 'b'),
    judge({}, [], 'c'),
    assess('a', factsOf({}), [], NOW),
  ];
  expect(expected.toReversed().sort(worstFirst)).toEqual(expected);
  expect(expected.map(({ level }) => level).join(' ')).toBe('fail fail fail fail warn warn warn warn ok ok none');
});

describe('the last outage', () => {
  class FakeLink extends Notifier<[boolean]> {
    online = true;
    set(online: boolean) {
      this.online = online;
      this.notify(online);
    }
  }

  function scene() {
    const disk = new Map();
    let date = NOW;
    return {
      wait: (seconds: number) => (date += seconds * 1000),
      start() {
        const link = new FakeLink();
        return { link, last: new LastOutage({ table: () => disk }, link, { ...SYSTEM_CLOCK, date: () => date }) };
      },
    };
  }
  const minute = { from: '2027-01-09T12:00:00Z', to: '2027-01-09T12:01:00Z' };

  test('is not replaced by a blip, nor forgotten in a restart', () => {
    const { start, wait } = scene();
    const { link, last } = start();
    expect(last.get()).toBeUndefined();
    for (const seconds of [60, 5]) {
      link.set(false);
      wait(seconds);
      link.set(true);
    }
    expect([last.get(), start().last.get()]).toEqual([minute, minute]);
  });

  test('spans a reboot with the link down', () => {
    const { start, wait } = scene();
    start().link.set(false);
    wait(30);
    const { link, last } = start();
    link.set(false);
    wait(30);
    link.set(true);
    expect(last.get()).toEqual(minute);
  });

  test('ends with the start of a hub that finds the link up', () => {
    const { start, wait } = scene();
    start().link.set(false);
    wait(60);
    const { last } = start();
    wait(15);
    expect(last.get()).toEqual(minute);
  });
});
