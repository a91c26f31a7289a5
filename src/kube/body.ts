import { StatusError } from './status.ts';

/**
 * All the bytes, or a stream that is read once. The reader sets its pace, which is the back-pressure, and a
 * stream that is cut short throws. A chunk is never changed once it has been handed out.
 */
export type Body = Buffer | AsyncIterable<Buffer>;

/** Counts what one request of a pod keeps in memory, against the budget that all pods share. */
export interface Meter {
  /**
   * States how many bytes `thing` now keeps for the request. 0 lets it go, and so does the end of the request. A thing
   * that several requests hold counts once. It never waits or throws, but it may abort this request or another.
   */
  hold(thing: object, bytes: number): void;
  /** Before a piece of heavy work: waits until the node has had its turn, and throws where the request is over. */
  step(): Promise<void> | undefined;
}

export async function readBody(body: Body | undefined, limit: number, meter?: Meter): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let size = 0;
  try {
    for await (const chunk of Buffer.isBuffer(body) ? [body] : (body ?? [])) {
      size += chunk.length;
      if (size > limit) throw new StatusError(413, 'RequestEntityTooLarge', `the body is larger than ${limit} bytes`);
      chunks.push(chunk);
      meter?.hold(chunks, size);
    }
  } finally {
    meter?.hold(chunks, 0);
  }
  return chunks.length === 1 ? (chunks[0] as Buffer) : Buffer.concat(chunks, size);
}

/** The answer would have to be held whole in protobuf, and is too large for that. In JSON it would stream. */
export class TooLargeForProtobuf extends StatusError {
  constructor() {
    super(502, 'InternalError', 'outpost cannot rewrite so large a list in protobuf; ask for JSON, or for pages');
  }
}
