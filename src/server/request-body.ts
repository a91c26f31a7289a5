import type { Readable } from 'node:stream';
import type { Body, Meter } from '../kube/body.ts';
import { StatusError } from '../kube/status.ts';

/** Up to this size a body is held whole, which is cheaper, and lets a write that never left go to another server. */
const HELD_BYTES = 64 << 10;

/** `length` is what the client declared, if it did. Where it did not, `meter` counts the body as it comes. */
export function receiveBody(
  input: Readable,
  length: number | undefined,
  limit: number,
  signal: AbortSignal,
  meter?: Meter,
): Body | Promise<Body> {
  if (length === undefined) return stream(input, limit, signal, meter);
  if (length > limit) throw tooLarge(limit);
  return length > HELD_BYTES ? stream(input, limit, signal) : collect(input, length);
}

/** Never settles where the client leaves halfway, and so nothing is sent on. */
function collect(input: Readable, length: number): Promise<Buffer> {
  return new Promise((resolve) => {
    const chunks: Buffer[] = [];
    let size = 0;
    input.on('data', (chunk: Buffer) => {
      chunks.push(chunk);
      size += chunk.length;
      if (size === length) resolve(chunks.length === 1 ? chunk : Buffer.concat(chunks));
    });
  });
}

async function* stream(input: Readable, limit: number, signal: AbortSignal, meter?: Meter): AsyncGenerator<Buffer> {
  let size = 0;
  // The connection must outlive a body that nobody finishes reading, to carry the answer.
  for await (const chunk of input.iterator({ destroyOnReturn: false })) {
    size += chunk.length;
    if (size > limit) throw tooLarge(limit);
    meter?.hold(input, size);
    yield chunk;
  }
  // An HTTP/2 stream that is reset can end as if it were whole.
  signal.throwIfAborted();
}

function tooLarge(limit: number): StatusError {
  return new StatusError(413, 'RequestEntityTooLarge', `outpost refuses a request body of more than ${limit} bytes`);
}
