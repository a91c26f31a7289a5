import { get, type IncomingMessage } from 'node:http';
import { text } from 'node:stream/consumers';
import { hostPort } from '../base/net.ts';
import type { HubStatus } from '../hub.ts';
import { WHY } from '../server/unserved.ts';
import { columns, formatAge, formatSize } from './columns.ts';

const MAX_ROWS = 6;

type Row = (string | number)[];

/** What `outpost status` prints. A line that starts with "!" needs attention. */
export function statusScreen(status: HubStatus, now: number): string {
  const { version, nodeName, workingMode, uptimeSeconds, memoryBytes, address, securePort, proxyPort } = status;
  const sections: [string, (string | undefined)[]][] = [
    [
      'Hub',
      [
        `${version} on ${nodeName}, ${workingMode} mode, up ${formatAge(uptimeSeconds)}, ${formatSize(memoryBytes)} of memory`,
      ],
    ],
    [
      'Listening',
      [`http://127.0.0.1:${proxyPort} for kubelet, https://${hostPort({ host: address, port: securePort })} for pods`],
    ],
    ['Link', linkLines(status, now)],
    ['Credentials', credentialLines(status, now)],
    ['Serving', servingLines(status, now)],
    ['Forwarding', forwardingLines(status)],
    ['Filters', filterLines(status)],
    ['Cache', status.cache ? cacheLines(status.cache) : ['none in cloud mode']],
    ['Outbox', status.cache ? outboxLines(status.cache) : []],
    ['Leases', status.leases ? leaseLines(status.leases) : []],
    ['Site', status.site ? siteLines(status.site) : []],
    ['Traffic', [trafficLine(status)]],
  ];
  const rows = sections.flatMap(([title, lines]) =>
    lines.filter((line) => line !== undefined).map((line, i) => [i === 0 ? title : '', line]),
  );
  return [
    columns(rows),
    agentTable(status),
    unservedTable(status, now),
    missTable(status, now),
    refusedTable(status, now),
  ]
    .filter(Boolean)
    .join('\n');
}

function alarm(problem: string | false | undefined): string | undefined {
  return problem ? `! ${problem}` : undefined;
}

function ago(time: string, now: number): string {
  return formatAge((now - Date.parse(time)) / 1000);
}

function expiry(time: string | undefined, now: number): string {
  if (!time) return '';
  const left = (Date.parse(time) - now) / 1000;
  return left > 0 ? `, expires in ${formatAge(left)}` : `, expired ${ago(time, now)} ago`;
}

function count(amount: number, noun: string): string {
  return `${amount} ${noun}${amount === 1 ? '' : 's'}`;
}

function linkLines({ link }: HubStatus, now: number): (string | undefined)[] {
  const state = `${link.online ? 'online' : '! offline'} for ${ago(link.since, now)}, ${count(link.outages, 'outage')} since the start`;
  return [state, ...link.servers.map(({ url, problem }) => alarm(problem && `${url}: ${problem}`) ?? `${url} is up`)];
}

function credentialLines({ credentials }: HubStatus, now: number): (string | undefined)[] {
  const { kind, source, expires, problem } = credentials;
  return [`${kind} from ${source}${expiry(expires, now)}`, alarm(problem)];
}

function servingLines({ serving }: HubStatus, now: number): (string | undefined)[] {
  const sources = {
    local: 'certificate from the local CA, never expires',
    cluster: `certificate from the cluster${expiry(serving.expires, now)}`,
    file: `certificate from --tls-cert-file${expiry(serving.expires, now)}`,
  };
  return [sources[serving.source], alarm(serving.problem)];
}

function forwardingLines({ forwarding, address }: HubStatus): (string | undefined)[] {
  if (!forwarding) return [];
  const { names, port, problem } = forwarding;
  return [
    names[0] && `the kubernetes Service, ${names[0]}, to ${hostPort({ host: address, port })}`,
    alarm(problem && `the kubernetes Service is not forwarded: ${problem}`),
  ];
}

function filterLines({ filtering: { filters, problems, waiting = [] } }: HubStatus): (string | undefined)[] {
  const names = (enabled: boolean): string[] => filters.filter((it) => it.enabled === enabled).map(({ name }) => name);
  const wrapped = (label: string, all: string[]): string[] =>
    (all.length > 0 && `${label}: ${all.join(', ')}`.match(/\S.{0,68}(?=\s|$)|\S+/g)) || [];
  return [
    ...wrapped('on', names(true)),
    ...wrapped('off', names(false)),
    ...filters.map(({ name, failures }) => alarm(failures > 0 && `${name} failed on ${count(failures, 'object')}`)),
    ...waiting.map(({ message }) => alarm(message)),
    ...problems.map(({ input, reason, filters: needing, message }) => {
      const what = reason === 'mistake' ? input : `input ${input} is ${reason}`;
      return alarm(`${what}${needing.length > 0 ? ` (for ${needing.join(', ')})` : ''}: ${message}`);
    }),
  ];
}

function cacheLines(cache: NonNullable<HubStatus['cache']>): (string | undefined)[] {
  const { views, bytes, maxBytes, ageSeconds, hits, misses, shared, behind, damaged, problem } = cache;
  const age = ageSeconds === undefined ? '' : `, last confirmed ${formatAge(ageSeconds)} ago`;
  const sharing = shared.map(
    ({ resource, encoding, readers }) => `${resource} in ${encoding} (${count(readers, 'reader')})`,
  );
  return [
    `${count(views, 'view')}, ${formatSize(bytes)} of ${formatSize(maxBytes)}${age}`,
    `offline reads: ${hits} answered, ${misses} missed`,
    sharing.length > 0 ? `shared: ${sharing.join(', ')}` : undefined,
    ...shared.map((view) => alarm(view.problem && `${view.resource} is not shared: ${view.problem}`)),
    alarm(behind > 0 && `${count(behind, 'view')} behind, of no use offline until read again`),
    alarm(damaged > 0 && `damage found ${count(damaged, 'time')}; run outpost cache verify`),
    alarm(problem && `nothing is being saved: ${problem}`),
  ];
}

function leaseLines({ items, problem }: NonNullable<HubStatus['leases']>): (string | undefined)[] {
  const states = {
    here: 'is held on this node',
    elsewhere: 'is held elsewhere, so nobody here may take it offline',
    free: 'is free',
    unknown: 'has not been read through the hub yet',
  };
  const lines = items.flatMap(({ name, held, pending, candidates, returns: { lost, refused } }) => [
    `${name} ${states[held]}; ${count(candidates, 'candidate')}${pending ? '; waits to be written back' : ''}`,
    alarm(lost > 0 && `${name} went to a holder elsewhere in ${count(lost, 'outage')}: two may have led`),
    alarm(refused > 0 && `the server refused the last holder of ${name} after ${count(refused, 'outage')}`),
  ]);
  return [...lines, alarm(problem)];
}

function siteLines(site: NonNullable<HubStatus['site']>): (string | undefined)[] {
  const { peers, leaders, followers, savedBytes, receivedBytes, sentBytes, refused, problem, forbidden } = site;
  const who = ({ name, address }: { name?: string; address: string }): string =>
    name ? `${name} at ${address}` : address;
  return [
    ...peers.map((it) =>
      it.state === 'live'
        ? `peer ${who(it)} is live, with ${count(it.pods, 'pod')}`
        : `${it.state === 'silent' ? '! ' : ''}peer ${who(it)} is ${it.state === 'silent' ? 'silent' : 'not heard yet'}${it.problem ? `: ${it.problem}` : ''}`,
    ),
    ...leaders.map((it) => {
      if (it.resources.length > 0) return `leader ${who(it)} serves ${it.resources.join(', ')}`;
      return alarm(it.problem && `leader ${who(it)} does not serve: ${it.problem}`) ?? `leader ${who(it)} stands by`;
    }),
    leaders[0] &&
      `${formatSize(savedBytes)} of events saved on the way from the server, for ${formatSize(receivedBytes)} from leaders`,
    followers === undefined ? undefined : `leading ${count(followers, 'node')}, ${formatSize(sentBytes)} sent`,
    refused > 0 ? `${count(refused, 'caller')} refused at the port; the log says why` : undefined,
    forbidden[0] && `no roster or leader: the node may not read ${forbidden.join(' or ')}`,
    alarm(problem),
  ];
}

function outboxLines({ outbox }: NonNullable<HubStatus['cache']>): string[] {
  const others = (outbox.kinds ?? []).filter(({ kind }) => kind !== 'events');
  return [
    `${count(outbox.events, 'Event')} waiting, ${outbox.delivered} delivered, ${outbox.dropped} dropped`,
    ...others.map(({ kind, waiting, enabled }) => {
      const line = `${kind}: ${count(waiting, 'write')} waiting`;
      return enabled ? line : `! ${line}, and not delivered while that kind is switched off`;
    }),
  ];
}

function refusedTable({ cache }: HubStatus, now: number): string {
  const rows = (cache?.outbox.refused ?? []).map(
    ({ kind, user, method, path, status, at }): Row => [`${method} ${path}`, kind, user, status, `${ago(at, now)} ago`],
  );
  return table(['REFUSED ON DELIVERY', 'KIND', 'AUTHOR', 'STATUS', 'WHEN'], rows);
}

function sum(items: readonly { bytes: number }[]): string {
  return formatSize(items.reduce((total, { bytes }) => total + bytes, 0));
}

function trafficLine({ link: { uplink }, traffic }: HubStatus): string {
  const wire = `uplink ${formatSize(uplink.received)} in, ${formatSize(uplink.sent)} out`;
  return `${wire}; ${sum(traffic.served)} served; ${count(traffic.openRequests, 'open request')}`;
}

/** The hub's own reads, shared watches among them, cost the uplink and serve nobody, so both sides name agents. */
function agentTable({ link: { received }, traffic: { agents, served } }: HubStatus): string {
  const both = [...served, ...received].sort((a, b) => b.bytes - a.bytes);
  const rows = [...new Set(both.map(({ agent }) => agent))].map((name): Row => {
    const own = <T extends { agent: string }>(items: readonly T[]): T[] => items.filter(({ agent }) => agent === name);
    const [seen] = own(agents);
    const top = own(both).find(({ resource }) => resource !== '')?.resource;
    const share = (items: typeof served): string => sum(own(items).filter(({ resource }) => resource === top));
    const mostly = top ? `${top} (${share(received)} / ${share(served)})` : '';
    return [
      name,
      seen?.requests ?? '-',
      seen ? `${formatAge(seen.idleSeconds)} ago` : '-',
      sum(own(received)),
      sum(own(served)),
      mostly,
    ];
  });
  return table(['AGENT', 'REQUESTS', 'LAST', 'UPLINK', 'SERVED', 'MOSTLY (UPLINK / SERVED)'], rows);
}

function unservedTable({ traffic: { unserved = [] } }: HubStatus, now: number): string {
  const rows = unserved.map(({ address, executable, pid, outcome, reason, count: times, open, last }): Row => {
    const who = executable ? `${executable} (pid ${pid})` : '-';
    return [address, who, outcome, times, open > 0 ? 'open' : `${ago(last, now)} ago`, WHY[reason]];
  });
  return table(['NOT SERVED', 'PROGRAM', 'OUTCOME', 'TIMES', 'LAST', 'WHY'], rows);
}

function missTable({ cache }: HubStatus, now: number): string {
  const rows = (cache?.recentMisses ?? []).map(
    ({ agent, verb, resource, count: times, last, why }): Row => [
      `${verb} ${resource}`,
      agent,
      times,
      `${ago(last, now)} ago`,
      why,
    ],
  );
  return table(['MISSED OFFLINE', 'AGENT', 'TIMES', 'LAST', 'WHY'], rows);
}

function table(heading: Row, rows: Row[]): string {
  const more = rows.length > MAX_ROWS ? `and ${rows.length - MAX_ROWS} more; -o json has them all\n` : '';
  return rows.length > 0 ? columns([heading, ...rows.slice(0, MAX_ROWS)]) + more : '';
}

const TIMEOUT_MS = 5000;

/** Asks the hub on this machine. Rejects, saying why, where none runs or it is not ready. */
export async function fetchStatus(settings: { bindAddress: string; servePort: number }): Promise<HubStatus> {
  const { bindAddress, servePort } = settings;
  const where = hostPort({
    host: ['0.0.0.0', '::'].includes(bindAddress) ? '127.0.0.1' : bindAddress,
    port: servePort,
  });
  const options = { agent: false, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await new Promise<IncomingMessage>((resolve, reject) => {
    get(`http://${where}/v1/status`, options, resolve).on('error', (error: NodeJS.ErrnoException) => {
      const why = error.code === 'ECONNREFUSED' ? 'is it running, and is that its --serve-port?' : error.message;
      reject(new Error(`no hub answers on ${where}: ${why}`));
    });
  });
  const body = await text(response);
  if (response.statusCode === 200) return JSON.parse(body);
  if (response.statusCode === 503) throw new Error(`the hub on ${where} is not ready: ${body.trim()}`);
  throw new Error(`what answers on ${where} is not the hub: /v1/status gave ${response.statusCode}`);
}
