import { closeSync, existsSync, openSync, readSync } from 'node:fs';
import type { Socket } from 'node:net';
import { endianness } from 'node:os';
import { isConnected } from '../../base/net.ts';
import type { Yielder } from '../../base/proc.ts';

export interface SocketOwner {
  readonly uid: number;
  /** As a link in /proc/PID/fd names it. */
  readonly link: string;
}

/** A client that has closed shows as uid 0 with inode 0, so only established rows with an inode count. */
const ESTABLISHED = /: (\S+ \S+) 01 \S+ \S+ \S+ +(\d+) +\d+ ([1-9]\d*) /g;
const TABLES = ['/proc/net/tcp', '/proc/net/tcp6'];
const chunk = Buffer.allocUnsafe(16 << 10);

/** Who owns the other end of each loopback connection. One pass over the kernel's tables serves them all. */
export async function findOwners(sockets: readonly Socket[], yieldIfDue: Yielder): Promise<Map<Socket, SocketOwner>> {
  const wanted = new Map(sockets.flatMap((socket) => spellingsOf(socket).map((ends) => [ends, socket] as const)));
  const owners = new Map<Socket, SocketOwner>();
  for (const table of TABLES) {
    if (owners.size === sockets.length || !existsSync(table)) continue;
    for (const rows of readRows(table)) {
      for (const [, ends, uid, inode] of rows.matchAll(ESTABLISHED)) {
        const socket = wanted.get(ends as string);
        // After a reset the same two ends may belong to a new connection, perhaps kubelet's.
        if (socket && isConnected(socket)) owners.set(socket, { uid: Number(uid), link: `socket:[${inode}]` });
      }
      if (owners.size === sockets.length) break;
      await yieldIfDue();
    }
  }
  return owners;
}

/** The connections of the network namespace whose tables are in `dir`: each one's own port, and its peer as `spell` has it. */
export async function establishedIn(
  dir: string,
  yieldIfDue: Yielder,
): Promise<{ port: number; peer: string; link: string }[]> {
  const found = [];
  for (const table of [`${dir}/tcp`, `${dir}/tcp6`].filter(existsSync)) {
    for (const rows of readRows(table)) {
      for (const [, ends = '', , inode] of rows.matchAll(ESTABLISHED)) {
        const [, port = '', peer = ''] = /:(\w+) (.*)/.exec(ends) ?? [];
        found.push({ port: Number.parseInt(port, 16), peer, link: `socket:[${inode}]` });
      }
      await yieldIfDue();
    }
  }
  return found;
}

/** The kernel hands out a page of whole rows at a time. */
function* readRows(table: string): Generator<string> {
  const fd = openSync(table, 'r');
  try {
    for (let size = readSync(fd, chunk); size > 0; size = readSync(fd, chunk)) yield chunk.toString('latin1', 0, size);
  } finally {
    closeSync(fd);
  }
}

/** The client's row: in tcp, or in tcp6 where it has an IPv6 or a dual-stack socket. */
function spellingsOf({ remoteAddress = '', remotePort = 0, localAddress = '', localPort = 0 }: Socket): string[] {
  const ends = (client: number[], hub: number[]): string => `${spell(client, remotePort)} ${spell(hub, localPort)}`;
  const zeros = (count: number): number[] => new Array(count).fill(0);
  if (localAddress === '::1') return remoteAddress === '::1' ? [ends([...zeros(15), 1], [...zeros(15), 1])] : [];
  if (remoteAddress === '' || localAddress === '') return [];
  const [client, hub] = [remoteAddress.split('.').map(Number), localAddress.split('.').map(Number)];
  const mapped = [...zeros(10), 255, 255];
  return [ends(client, hub), ends([...mapped, ...client], [...mapped, ...hub])];
}

/** As the kernel's tables have it. */
export function spell(address: number[], port: number): string {
  const words = Buffer.from(address);
  if (endianness() === 'LE') words.swap32();
  return `${words.toString('hex')}:${port.toString(16).padStart(4, '0')}`.toUpperCase();
}

export function bytesOf(address: string): number[] {
  if (!address.includes(':')) return address.split('.').map(Number);
  const [head = [], tail = []] = address.split('::').map((part) => part.split(':').filter(Boolean));
  const groups = [...head, ...new Array(8 - head.length - tail.length).fill('0'), ...tail];
  return [...Buffer.from(groups.map((group) => group.padStart(4, '0')).join(''), 'hex')];
}
