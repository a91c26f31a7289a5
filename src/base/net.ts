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
