import type { SiteReport } from '../site/report.ts';
import { type Finding, ok, shipped, someOf, warn } from './finding.ts';

/** Whether this hub hears its peers, and gets from its leaders what they are there for. */
export function checkSite({ pool, peers, leaders, followers, savedBytes, problem, forbidden }: SiteReport): Finding[] {
  const findings: Finding[] = [];
  const reach = (address: string): string =>
    `see that the hub at ${address} runs, and that the firewalls admit that port`;
  if (problem)
    findings.push(warn('site', `other hubs cannot reach this one: ${problem}`, 'correct node-ip or multiplexer-port'));
  if (forbidden.length > 0 && peers.length === 0) {
    const enable = `run \`kubectl apply -f ${shipped('controller-sites.yaml')}\``;
    findings.push(ok('site', `the pool ${pool} has no roster; if its nodes share a LAN, ${enable}`));
  }
  for (const { name, address, state, problem: why = 'it does not answer' } of peers) {
    const message = `the peer ${name ?? address} is silent, so in an outage its pods could not be reached after its reboot: ${why}`;
    if (state === 'silent') findings.push(warn('site', message, `${reach(address)}, and that it lists this node`));
  }
  const live = peers.flatMap(({ name = '', state }) => (state === 'live' ? name : []));
  if (live.length > 0) findings.push(ok('site', `live peers: ${someOf(live, 8)}`));
  const serving = leaders.find(({ resources }) => resources.length > 0);
  if (serving)
    findings.push(ok('site', `following ${serving.name}, which has saved ${Math.round(savedBytes / 1024)} KiB`));
  for (const { name, address, problem: why } of serving ? [] : leaders) {
    if (why)
      findings.push(warn('site', `the leader ${name} does not serve, so the server does: ${why}`, reach(address)));
  }
  if (followers !== undefined) findings.push(ok('site', `followers: ${followers}`));
  return findings;
}
