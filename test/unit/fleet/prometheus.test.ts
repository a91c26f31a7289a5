import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { load } from 'js-yaml';
import { assess } from '../../../src/fleet/assessment.ts';
import { fleetMetrics } from '../../../src/fleet/metrics.ts';
import { factsOf } from '../../../src/fleet/node-facts.ts';
import { formatMetrics } from '../../../src/server/metrics.ts';
import { type Shop, shopNode, tolerating } from '../../support/fleet.ts';
import { promtool, testRules } from '../../support/promtool.ts';
import { projectRoot } from '../../support/scratch.ts';

const pathOf = (file: string) => join(projectRoot, 'config', file);
const rulesIn = (file: string): any[] => (load(readFileSync(pathOf(file), 'utf8')) as any).groups[0].rules;

/** Each has a sample a minute, in promtool's notation. */
type Series = Record<string, string>;

interface Case {
  /** The minute from which it fires. It must not in the minute before. */
  at: number;
  series: Series;
  labels: Record<string, string>;
}

/** A test group in which the rule fires on time, for these labels alone, and with every blank in its texts filled. */
function firing(rule: any, { at, series, labels }: Case) {
  const fill = (text: string) => text.replace(/{{ \$labels\.(\w+) }}/g, (_, name) => labels[name]);
  const { summary, description } = rule.annotations;
  const alert = {
    exp_labels: { ...labels, ...rule.labels },
    exp_annotations: { summary: fill(summary), description: fill(description) },
  };
  return {
    interval: '1m',
    input_series: Object.entries(series).map(([series, values]) => ({ series, values })),
    alert_rule_test: [
      ...(at > 0 ? [{ alertname: rule.alert, eval_time: `${at - 1}m`, exp_alerts: [] }] : []),
      { alertname: rule.alert, eval_time: `${at}m`, exp_alerts: [alert] },
    ],
  };
}

async function expectToFire(file: string, cases: Record<string, Case>) {
  const rules = rulesIn(file);
  expect(Object.keys(cases)).toEqual(rules.map(({ alert }) => alert));
  await promtool(['check', 'rules', '--lint-fatal', pathOf(file)]);
  await testRules(
    [file],
    rules.map((rule) => firing(rule, cases[rule.alert])),
  );
}

test("each of the hub's alerts fires on time for a sick hub, and not for a healthy one", async () => {
  const on = (instance: string, metric: string, labels: Series = {}) =>
    `${metric}{${Object.entries({ instance, ...labels }).map(([name, value]) => `${name}="${value}"`)}}`;
  const hubs = (at: number, metric: string, sick: string, healthy: string, labels?: Series, more?: Series): Case => ({
    at,
    series: { [on('sick', metric, labels)]: sick, [on('healthy', metric, labels)]: healthy, ...more },
    labels: { instance: 'sick', ...labels },
  });
  const [zero, one, once] = ['0x90', '1x90', '0 0 0 1x90'];
  const days = (count: number) => `${count * 86_400}x90`;
  await expectToFire('alerts.yaml', {
    OutpostDown: hubs(5, 'up', zero, one, { job: 'outpost' }, { [on('other', 'up', { job: 'other' })]: zero }),
    OutpostRestarting: hubs(8, 'outpost_uptime_seconds', '5 65 5 65 5 65 5 65 5', '5 65 5+60x90'),
    OutpostOffline: hubs(15, 'outpost_link_up', zero, '0x10 1x80'),
    OutpostLinkFlapping: hubs(3, 'outpost_link_outages_total', '0 0 0 11x90', once),
    OutpostCredentialsUnusable: hubs(5, 'outpost_credentials_usable', zero, one),
    OutpostClientCertificateExpiring: hubs(60, 'outpost_client_certificate_expiry_timestamp_seconds', days(6), days(8)),
    OutpostServingCertificateExpiring: hubs(
      60,
      'outpost_serving_certificate_expiry_timestamp_seconds',
      days(6),
      days(8),
    ),
    OutpostServingCertificateProblem: hubs(30, 'outpost_serving_certificate_ok', zero, one),
    OutpostCacheNotSaving: hubs(5, 'outpost_cache_saving', zero, one),
    OutpostCacheDamaged: hubs(3, 'outpost_cache_damage_total', once, zero),
    OutpostCacheEvicting: hubs(3, 'outpost_cache_evictions_total', once, once, undefined, {
      [on('sick', 'outpost_cache_bytes')]: '90x90',
      [on('sick', 'outpost_cache_max_bytes')]: '100x90',
      [on('healthy', 'outpost_cache_bytes')]: '70x90',
      [on('healthy', 'outpost_cache_max_bytes')]: '100x90',
    }),
    OutpostCacheBehind: hubs(30, 'outpost_cache_views_behind', one, one, undefined, {
      [on('sick', 'outpost_link_up')]: one,
      [on('healthy', 'outpost_link_up')]: zero,
    }),
    OutpostEventsDropped: hubs(3, 'outpost_outbox_dropped_total', once, one, { reason: 'full' }),
    OutpostFilterFailing: hubs(
      3,
      'outpost_filter_objects_total',
      once,
      one,
      { filter: 'mine', result: 'failed' },
      {
        [on('healthy', 'outpost_filter_objects_total', { filter: 'mine', result: 'changed' })]: once,
      },
    ),
    OutpostFilterInputMissing: hubs(
      30,
      'outpost_filter_input_missing',
      one,
      zero,
      { input: 'pool', reason: 'forbidden' },
      {
        [on('healthy', 'outpost_filter_input_missing', { input: 'yurt-hub-cfg', reason: 'forbidden' })]: one,
      },
    ),
    OutpostCallerLimited: {
      ...hubs(
        16,
        'outpost_requests_total',
        '0+6000x90',
        '0+30x90',
        { code: '429' },
        {
          [on('healthy', 'outpost_requests_total', { code: '200' })]: '0+6000x90',
        },
      ),
      labels: { instance: 'sick' },
    },
  });
});

describe("the fleet's metrics", () => {
  /** What the controller serves for these nodes at the start of 1970, which is when promtool's time begins. */
  function exported(shops: Record<string, Shop>) {
    const nodes = Object.entries(shops).map(([name, shop]) =>
      assess(name, factsOf(shopNode(name, { pool: 'north', ...shop }, 0)), [tolerating(1800)], 0),
    );
    return formatMetrics(fleetMetrics(nodes));
  }

  /** As scraped from two replicas. */
  async function scraped(shops: Record<string, Shop>): Promise<Series> {
    const lines = (await exported(shops)).matchAll(/^(outpost_fleet.*)} (\d+)$/gm);
    const replicas = ([, series, value]: string[]) =>
      ['a', 'b'].map((it) => [`${series},instance="${it}"}`, `${value}x90`]);
    return Object.fromEntries(lines.flatMap(replicas));
  }

  const DAY = 86_400;
  const fleet: Record<string, Shop> = {
    fine: {},
    away: { silentFor: 0, report: { certificateExpires: '1970-01-03T00:00:00Z' } },
    blocked: {
      report: {
        offlineReboot: 'blocked',
        reasons: ['bypass'],
        lastOutage: { from: '1970-01-01T00:00:00Z', to: '1970-01-01T00:05:00Z' },
      },
    },
    elsewhere: { pool: 'south', report: { offlineReboot: 'blocked', version: '9.9.9' } },
  };

  test("pass promtool's lint", async () => {
    await promtool(['check', 'metrics'], await exported({ ...fleet, forever: { autonomy: '0' } }));
  });

  test('make each alert fire on time and once, for the sick node alone', async () => {
    const sick = async (at: number, shop: Shop, healthy: Shop = {}): Promise<Case> => ({
      at,
      series: await scraped({ sick: shop, healthy }),
      labels: { node: 'sick', pool: 'north' },
    });
    await expectToFire('fleet-alerts.yaml', {
      OutpostFleetUnseen: { at: 13, series: { 'outpost_fleet_nodes{level="ok"}': '1 1 1 stale' }, labels: {} },
      OutpostNodeEvicting: await sick(1, { silentFor: 0 }),
      OutpostNodeOffline: await sick(15, { silentFor: 0 }),
      OutpostNodeRebootBlocked: await sick(30, fleet.blocked, { report: { reasons: ['no-dns'] } }),
      OutpostNodeDiskFailing: await sick(5, { report: { disk: 'failing' } }),
      OutpostNodeDiskDamaged: await sick(0, { report: { disk: 'damaged' } }),
      OutpostNodeCertificateExpiring: await sick(60, { report: fleet.away.report }),
      OutpostNodeNotReporting: await sick(30, { report: 'nonsense' }, { report: null, silentFor: 0 }),
      OutpostNodeNotAutonomous: await sick(60, { autonomy: 'three days' }),
    });
  });

  test("give each of the dashboard's panels its answer, for the chosen pool", async () => {
    const of = (node: string, more = '') => `{node="${node}",pool="north"${more}}`;
    const answers: Record<string, Record<string, number>> = {
      Nodes: { '{}': 3 },
      Failing: { '{}': 2 },
      Offline: { '{}': 1 },
      'Would not reboot offline': { '{}': 1 },
      'Nodes with each problem': Object.fromEntries(
        ['evicting', 'offline', 'certificate-expiring', 'reboot-blocked'].map((it) => [`{problem="${it}"}`, 1]),
      ),
      Versions: { '{version="0.1.0"}': 3 },
      Problems: {
        [of('away', ',level="fail",problem="evicting"')]: 1,
        [of('away', ',level="warn",problem="offline"')]: 1,
        [of('away', ',level="warn",problem="certificate-expiring"')]: 1,
        [of('blocked', ',level="fail",problem="reboot-blocked"')]: 1,
      },
      'Time left before eviction': { [of('away')]: 1200 },
      'Offline nodes': { [of('away')]: 600 },
      'What an offline reboot would break': { [of('blocked', ',reason="bypass"')]: 1 },
      'Certificates that end first': {
        [of('away')]: 2 * DAY - 600,
        [of('fine')]: 300 * DAY - 600,
        [of('blocked')]: 300 * DAY - 600,
      },
      'Last outage, if it ended within a week': { [of('blocked')]: 300 },
    };
    const { panels } = JSON.parse(readFileSync(pathOf('fleet-dashboard.json'), 'utf8'));
    expect(panels.map(({ title }: any) => title)).toEqual(Object.keys(answers));
    const input_series = Object.entries(await scraped(fleet)).map(([series, values]) => ({ series, values }));
    const promql_expr_test = panels.map(({ title, targets: [{ expr }] }: any) => ({
      expr: expr.replaceAll('$pool', 'north'),
      eval_time: '10m',
      exp_samples: Object.entries(answers[title]).map(([labels, value]) => ({ labels, value })),
    }));
    await testRules([], [{ interval: '1m', input_series, promql_expr_test }]);
  });

  test('are all in the docs', () => {
    const docs = readFileSync(join(projectRoot, 'docs/fleet.md'), 'utf8');
    const names = [
      ...fleetMetrics([]).map(({ name }) => name.replace('outpost_fleet_', '')),
      ...rulesIn('fleet-alerts.yaml').map(({ alert }) => alert),
    ];
    expect(names.filter((name) => !docs.includes(`\`${name}`))).toEqual([]);
  });
});
