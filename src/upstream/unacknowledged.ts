import { readFile } from 'node:fs/promises';
import type { Socket } from 'node:net';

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
