import { isIP } from 'node:net';
import { type Caller, type Headers, HOP_BY_HOP } from '../kube/handler.ts';
import { StatusError } from '../kube/status.ts';

export const NODE: Caller = { kind: 'node' };
export const ANONYMOUS: Caller = { kind: 'anonymous' };

/** kube-apiserver reads only the first of each, so the stages must not see a second. */
const FIRST_ONLY = new Set(['accept', 'accept-encoding', 'content-type', 'user-agent']);

export interface Head {
  readonly headers: Headers;
  /** Absent where the request brings no credentials of any kind, and so might be the node's. */
  readonly caller: Caller | undefined;
  readonly impersonating: boolean;
  readonly host: string;
  readonly chunked: boolean;
}

/** From names and values in turn, as they arrived: Node.js' own parsing drops or joins repeated headers. */
export function readHead(raw: readonly string[]): Head {
  const headers: Record<string, string | string[]> = {};
  let authorization: string | undefined;
  let host = '';
  let impersonating = false;
  let chunked = false;
  for (let i = 0; i < raw.length; i += 2) {
    const name = (raw[i] as string).toLowerCase();
    const value = raw[i + 1] as string;
    if (name === 'authorization') {
      if (authorization !== undefined)
        throw new StatusError(400, 'BadRequest', 'outpost refuses two Authorization headers');
      authorization = value;
    } else if (name === 'host') host += value;
    else if (HOP_BY_HOP.has(name) || name.startsWith(':') || name === '__proto__')
      chunked ||= name === 'transfer-encoding';
    else if (!Object.hasOwn(headers, name)) {
      headers[name] = value;
      impersonating ||= name.startsWith('impersonate-');
    } else if (!FIRST_ONLY.has(name)) headers[name] = [headers[name] as string | string[], value].flat();
  }
  return { headers, caller: callerOf(authorization, headers), impersonating, host, chunked };
}

function callerOf(authorization: string | undefined, headers: Headers): Caller | undefined {
  if (authorization) return { kind: 'token', authorization };
  // A WebSocket may carry its token as a subprotocol, and the node's certificate would outrank it.
  const protocols = headers['sec-websocket-protocol'];
  return authorization === '' || (protocols && /bearer\.authorization/i.test(`${protocols}`)) ? ANONYMOUS : undefined;
}

/** False where a DNS name, which anybody can point at loopback, brought the client here. */
export function namesThisMachine(host: string): boolean {
  if (host.startsWith('127.0.0.1:')) return true;
  const name = host.replace(/:\d+$/, '').replace(/^\[(.*)\]$/, '$1');
  return name.toLowerCase() === 'localhost' || isIP(name) !== 0;
}
