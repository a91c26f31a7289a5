import { readFile } from 'node:fs/promises';
import type { Socket } from 'node:net';
import { urlToHttpOptions } from 'node:url';

export interface HostPort {
  /** An IPv6 address has no brackets. */
  readonly host: string;
  readonly port: number;
}

export function hostPort({ host, port }: HostPort): string {
  return `${host.includes(':') ? `[${host}]` : host}:${port}`;
}

export function addressOf(url: URL): HostPort {
  return {
    host: urlToHttpOptions(url).hostname ?? '',
    port: Number(url.port || (url.protocol === 'http:' ? 80 : 443)),
  };
}

/**
 * Whether the kernel still has the connection. Node.js may not know of a reset: an HTTP/2 session that writes twice
 * after one waits for ever for the second write, and reads nothing meanwhile.
 */
export function isConnected(socket: Socket): boolean {
  const { _handle: handle } = socket as Socket & { _handle?: { getpeername(out: object): number } };
  return handle != null && !handle.getpeername({});
}

const TABLES = ['/proc/net/tcp', '/proc/net/tcp6'];
/** The two ports of an established connection whose send queue is not empty. */
const QUEUED = /:([0-9A-F]{4}) \S+:([0-9A-F]{4}) 01 (?!0{8})/g;

/**
 * Returns a test for whether a socket has sent bytes that its peer has yet to acknowledge. A slow server acknowledges
 * a request at once, and a connection that a NAT has forgotten never does. Only the kernel can tell them apart.
 */
export async function findUnacknowledged(): Promise<(socket: Socket) => boolean> {
  const tables = await Promise.all(TABLES.map((table) => readFile(table, 'latin1').catch(() => '')));
  const rows = [...tables.join('').matchAll(QUEUED)];
  const ports = new Set(rows.map(([, local, remote]) => `${Number(`0x${local}`)} ${Number(`0x${remote}`)}`));
  return ({ localPort, remotePort }) => ports.has(`${localPort} ${remotePort}`);
}
