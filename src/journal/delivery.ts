import type { Caller, Handler, Headers, Stage } from '../kube/handler.ts';
import { callJson, ownRequest } from '../kube/own-request.ts';
import { agentOf } from '../kube/request.ts';
import { ConnectionError, StatusError, UnreachableError } from '../kube/status.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { bufferResponse } from '../wire/framing.ts';
import type { QueuedWrite, WriteKind } from './kind.ts';
import type { QueueEntry } from './queue.ts';

/** The status of a delivery that could not be made. */
export const NO_ANSWER = 0;

interface Attempt {
  readonly server: Handler;
  /** The cache's stage that keeps replies. */
  readonly record: Stage;
  /** The author. */
  readonly caller: Caller;
  readonly signal: AbortSignal;
}

/** One attempt to deliver a write, in its kind's own way if that has one. Resolves to its status, and never rejects. */
export async function deliver(kind: WriteKind, entry: QueueEntry, attempt: Attempt): Promise<number> {
  const { server, record, caller, signal } = attempt;
  try {
    if (!kind.deliver) return await sendAsItCame(entry, attempt);
    await kind.deliver(entry.letter, {
      call: <T>(method: string, url: string, json?: unknown, headers?: Headers): Promise<T> =>
        callJson<T>(server, method, url, { caller, signal, json, headers, exact: true }),
      async send(write): Promise<void> {
        // In JSON, in which a draft reads the cached copy.
        const status = await send(write, 'application/json', { ...attempt, server: record(server) });
        if (status >= 300) throw new StatusError(status, '', `${write.method} ${write.event}: HTTP ${status}`);
      },
    });
    return 200;
  } catch (error) {
    // A delivery that could not be made is no fault of the write's. One that broke off or timed out may be.
    if (error instanceof UnreachableError || (error instanceof ConnectionError && !error.sent)) return NO_ANSWER;
    return error instanceof StatusError ? error.status.code : 502;
  }
}

async function sendAsItCame({ letter: write, original }: QueueEntry, attempt: Attempt): Promise<number> {
  const accept = `${contentTypeOf('protobuf')}, application/json`;
  const status = await send(write, accept, attempt);
  if (status !== 404 || original === undefined) return status;
  const recreated = await send(original, accept, attempt);
  return recreated < 300 ? send(write, accept, attempt) : recreated;
}

async function send(write: QueuedWrite, accept: string, { server, caller, signal }: Attempt): Promise<number> {
  const { method, url, contentType, userAgent, body } = write;
  const headers = { accept, 'content-type': contentType, 'user-agent': userAgent };
  const request = { ...ownRequest(method, url, { caller, headers, signal }), body: Buffer.from(body, 'base64') };
  const { status } = await bufferResponse(await server({ ...request, agent: agentOf(userAgent) }));
  // A create that conflicts has arrived before, by an attempt whose answer was lost.
  return status === 409 && method === 'POST' ? 200 : status;
}
