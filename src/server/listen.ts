import { once } from 'node:events';
import { isIPv6, type Server } from 'node:net';

export function hostPort(host: string, port: number): string {
  return `${isIPv6(host) ? `[${host}]` : host}:${port}`;
}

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

/** `flag` names the setting, for the error. */
export async function listen(server: Server, host: string, port: number, flag: string): Promise<void> {
  try {
    await once(server.listen({ host, port, backlog: 4096 }), 'listening');
  } catch (error) {
    throw new ListenError(hostPort(host, port), flag, error as Error);
  }
}
