import { StatusError } from './status.ts';

/**
 * All the bytes, or a stream that is read once. The reader sets its pace, which is the back-pressure, and a
 * stream that is cut short throws. A chunk is never changed once it has been handed out.
 */
export type Body = Buffer | AsyncIterable<Buffer>;

export async function readBody(body: Body | undefined, limit: number): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let size = 0;
  for await (const chunk of Buffer.isBuffer(body) ? [body] : (body ?? [])) {
    size += chunk.length;
    if (size > limit) throw new StatusError(413, 'RequestEntityTooLarge', `the body is larger than ${limit} bytes`);
    chunks.push(chunk);
  }
  return chunks.length === 1 ? (chunks[0] as Buffer) : Buffer.concat(chunks, size);
}
