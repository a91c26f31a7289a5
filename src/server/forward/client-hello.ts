import type { Socket } from 'node:net';

const HANDSHAKE = 22;
const HEADER_BYTES = 5;
const MAX_RECORD_BYTES = 1 << 14;

/**
 * Waits for the client's first TLS record, and leaves it unread in the socket. Of anything else it takes what has
 * come. Undefined where the client leaves first.
 */
export function peekRecord(socket: Socket): Promise<Buffer | undefined> {
  return new Promise((resolve) => {
    let bytes = Buffer.alloc(0);
    const left = (): void => resolve(undefined);
    const take = (chunk: Buffer): void => {
      bytes = Buffer.concat([bytes, chunk]);
      const length = bytes.length < HEADER_BYTES ? MAX_RECORD_BYTES : bytes.readUInt16BE(3);
      if (bytes[0] === HANDSHAKE && bytes.length < HEADER_BYTES + Math.min(length, MAX_RECORD_BYTES)) return;
      socket.off('data', take).off('close', left).pause().unshift(bytes);
      resolve(bytes);
    };
    socket.on('data', take).once('close', left);
  });
}

/** The name that a ClientHello asks for (RFC 6066), or "" for none. Undefined where it is no whole ClientHello. */
export function serverNameIn(record: Buffer): string | undefined {
  if (record[0] !== HANDSHAKE || record[HEADER_BYTES] !== 1) return undefined;
  try {
    // Past the message's header, the version and the random bytes; then the session, ciphers and compression.
    let at = HEADER_BYTES + 4 + 2 + 32;
    for (const lengthBytes of [1, 2, 1]) at += lengthBytes + record.readUIntBE(at, lengthBytes);
    const end = at + 2 + record.readUInt16BE(at);
    if (end > record.length) return undefined;
    for (at += 2; at < end; at += 4 + record.readUInt16BE(at + 2)) {
      if (record.readUInt16BE(at) === 0) return record.toString('latin1', at + 9, at + 9 + record.readUInt16BE(at + 7));
    }
    return '';
  } catch {
    return undefined;
  }
}
