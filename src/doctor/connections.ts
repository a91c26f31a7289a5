import { existsSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { SocketAddress } from 'node:net';
import { endianness } from 'node:os';
import type { HostPort } from '../base/net.ts';
import { type Process, readProc } from './processes.ts';

const CONNTRACK = '/proc/net/nf_conntrack';
/** An entry gives both ends as the client sent them, then as they answered. */
const ENDED_FLOW = / tcp .* (?:TIME_WAIT|CLOSE) src=(\S+) dst=(\S+) sport=\d+ dport=(\d+) .*?src=(\S+) /;
const STATES = new Map<string, TcpConnection['state']>([
  ['01', 'open'],
  ['02', 'dialling'],
  // TIME_WAIT lasts a minute, and so shows a client that connects only for a moment.
  ['06', 'closed'],
]);

export interface TcpConnection {
  readonly local: HostPort;
  readonly remote: HostPort;
  readonly state: 'open' | 'dialling' | 'closed';
  readonly inode: string;
}

/** The TCP connections in the network namespace of this process, whoever holds them. */
export async function connectionsAround({ pid }: Process): Promise<TcpConnection[]> {
  return parseConnections((await Promise.all([readProc(pid, 'net/tcp'), readProc(pid, 'net/tcp6')])).join('\n'));
}

/** A connection that has ended, as the kernel's connection tracking remembers it. */
export interface EndedFlow {
  readonly from: string;
  readonly to: HostPort;
  /** Differs from `to` where that is a ClusterIP. */
  readonly answeredBy: string;
}

/** A connection that ended in a reset, as many do, leaves no socket behind. Not every kernel shows these. */
export async function* endedFlows(): AsyncGenerator<EndedFlow> {
  if (!existsSync(CONNTRACK)) return;
  for await (const line of (await open(CONNTRACK)).readLines()) {
    const [, from, host = '', port, by = ''] = ENDED_FLOW.exec(line) ?? [];
    if (from)
      yield { from: canonical(from), to: { host: canonical(host), port: Number(port) }, answeredBy: canonical(by) };
  }
}

/** Of /proc/net/tcp or tcp6. */
export function parseConnections(table: string): TcpConnection[] {
  return table.split('\n').flatMap((row) => {
    const [, local = '', remote = '', code = '', , , , , , inode = ''] = row.trim().split(/ +/);
    const state = STATES.get(code);
    return state ? [{ local: endpointOf(local), remote: endpointOf(remote), state, inode }] : [];
  });
}

export function isSame(a: HostPort, b: HostPort | undefined): boolean {
  return a.host === b?.host && a.port === b.port;
}

/** One spelling for each address, and IPv4's for one that a dual-stack socket has mapped. */
export function canonical(host: string): string {
  if (!host.includes(':')) return host;
  return new SocketAddress({ address: host, family: 'ipv6' }).address.replace(/^::ffff:(?=\d+\.)/, '');
}

function endpointOf(text: string): HostPort {
  const [address = '', port = ''] = text.split(':');
  const bytes = Buffer.from(address, 'hex');
  if (endianness() === 'LE') bytes.swap32();
  const host = bytes.length === 4 ? bytes.join('.') : bytes.toString('hex').replace(/.{4}(?!$)/g, '$&:');
  return { host: canonical(host), port: Number.parseInt(port, 16) };
}
