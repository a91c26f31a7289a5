import { once } from 'node:events';
import type { AddressInfo, Server } from 'node:net';
import { hostPort } from '../base/net.ts';

const BACKLOG = 4096;

export class ListenError extends Error {
  override readonly name = 'ListenError';
  readonly code: string | undefined;

  constructor(where: string, flag: string, { code, message }: NodeJS.ErrnoException) {
    const reasons: Record<string, string> = {
      EADDRINUSE: 'it is in use; stop the other hub or Yurthub, or choose another port',
      EADDRNOTAVAIL: 'this machine has no such address',
    };
    super(`cannot listen on ${where} (${flag}): ${reasons[code ?? ''] ?? message}`);
    this.code = code;
  }
}

/** The descriptors of the listening sockets that systemd has passed to this process; see sd_listen_fds(3). */
export function passedSockets({ LISTEN_PID, LISTEN_FDS }: NodeJS.ProcessEnv): number[] {
  return LISTEN_PID === String(process.pid) ? Array.from({ length: Number(LISTEN_FDS) }, (_, i) => 3 + i) : [];
}

/** Without a host it listens on all addresses. `flag` names the setting, for the error. */
export async function listen(server: Server, host: string | undefined, port: number, flag: string): Promise<void> {
  try {
    await once(server.listen({ host, port, backlog: BACKLOG }), 'listening');
  } catch (error) {
    throw new ListenError(hostPort({ host: host ?? '*', port }), flag, error as Error);
  }
}

/** Resolves to where the passed socket listens, as `hostPort` spells it. */
export async function adopt(server: Server, fd: number): Promise<string> {
  try {
    await once(server.listen({ fd }, BACKLOG), 'listening');
  } catch (error) {
    throw new ListenError(`descriptor ${fd}`, 'LISTEN_FDS', error as Error);
  }
  const { address = 'no TCP address', port = 0 } = (server.address() ?? {}) as Partial<AddressInfo>;
  return hostPort({ host: address, port });
}
