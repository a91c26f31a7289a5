import { STATUS_CODES } from 'node:http';
import type { Duplex } from 'node:stream';
import { finished, pipeline } from 'node:stream/promises';
import { type ApiResponse, statusResponse } from '../kube/handler.ts';
import { StatusError } from '../kube/status.ts';
import type { Answer } from './exchange.ts';

const LINGER_MS = 5000;

/**
 * Gives a client that asked for an upgrade the server's answer, and after a 101 joins the two connections until either
 * ends. Nothing that the client sent after its headers goes upstream before the 101, where it would be a request.
 */
export async function tunnel(asking: Promise<Answer>, client: Duplex, head: Buffer): Promise<number> {
  const answer: Answer = await asking.catch((error: Error) =>
    statusResponse((error instanceof StatusError ? error : new StatusError(502, 'BadGateway', error.message)).status),
  );
  const { socket, body } = answer;
  client.write(headOf(socket ? answer : { ...answer, headers: { ...answer.headers, connection: 'close' } }));
  if (socket) {
    socket.write(head);
    client.pipe(socket);
  }
  // The server's end closes the tunnel; the client's may be only the end of its input.
  await pipeline(socket ?? (Buffer.isBuffer(body) ? [body] : body), client).catch(() => undefined);
  socket?.destroy();
  // Closing with input unread would reset the connection, and drop what the client has yet to receive.
  await finished(client.unpipe().resume(), { signal: AbortSignal.timeout(LINGER_MS) }).catch(() => undefined);
  client.destroy();
  return answer.status;
}

function headOf({ status, headers }: ApiResponse): Buffer {
  const lines = Object.entries(headers).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => `${name}: ${value}`),
  );
  return Buffer.from([`HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ''}`, ...lines, '', ''].join('\r\n'), 'latin1');
}
