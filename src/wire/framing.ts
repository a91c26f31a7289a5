import { pipeline } from 'node:stream';
import { createGunzip, gunzipSync } from 'node:zlib';
import { noteGarbage, takeFromEngine } from '../base/runtime-tuning.ts';
import { type Body, type Meter, readBody } from '../kube/body.ts';
import { type ApiResponse, type Headers, header } from '../kube/handler.ts';
import { StatusError } from '../kube/status.ts';
import { type Encoding, formatOf } from './encoding.ts';
import { ListBody } from './list.ts';
import { MAX_HELD_BYTES, malformed } from './malformed.ts';
import { type RawObject, readObject } from './raw-object.ts';
import { WatchBody } from './watch.ts';
import { splitWatch } from './watch-splitter.ts';

/** How much is inflated at a time. A watch keeps its buffer for its whole life, and most of its events are small. */
const INFLATED_BYTES = { answer: 256 << 10, watch: 16 << 10 };
const ZLIB_STATE_BYTES = 32 << 10;
/** Any one object, and a few milliseconds of work. */
const INFLATED_AT_ONCE_BYTES = 4 << 20;

/** Undefined unless the response is a 200 in JSON or protobuf. */
export function frameList(response: ApiResponse): (ApiResponse & { body: ListBody }) | undefined {
  if (response.body instanceof ListBody) return response as ApiResponse & { body: ListBody };
  const encoding = framedEncoding(response);
  return encoding && withBody(response, ListBody.split(encoding, inflated(response), response.meter));
}

/** Undefined unless the response is a 200 in JSON or protobuf. */
export function frameWatch(response: ApiResponse): (ApiResponse & { body: WatchBody }) | undefined {
  if (response.body instanceof WatchBody) return response as ApiResponse & { body: WatchBody };
  const encoding = framedEncoding(response);
  if (!encoding) return undefined;
  const events = splitWatch(encoding, inflated(response, INFLATED_BYTES.watch), response.meter);
  return withBody(response, new WatchBody(encoding, events));
}

/** For a client that did not ask for gzip. It streams. */
export function inflateResponse(response: ApiResponse): ApiResponse {
  return withBody(response, inflated(response));
}

/** The whole body, inflated. One past `limit` throws a 502. */
export async function bufferResponse(
  response: ApiResponse,
  limit = MAX_HELD_BYTES / 4,
): Promise<ApiResponse & { body: Buffer }> {
  if (inflatesAtOnce(response, limit)) {
    // In pieces, all of a burst of answers would be in memory together.
    await response.meter?.step();
    return inflateAtOnce(response);
  }
  const body = inflated(response);
  try {
    return withBody(response, Buffer.isBuffer(body) ? body : await readBody(body, limit, response.meter));
  } catch (error) {
    throw error instanceof StatusError && error.status.code === 413 ? malformed(error.message) : error;
  }
}

function framedEncoding({ status, headers }: ApiResponse): Encoding | undefined {
  const format = formatOf(header(headers, 'content-type'));
  const readable = ['', 'identity', 'gzip'].includes(header(headers, 'content-encoding'));
  return status === 200 && readable && format?.as !== 'Table' ? format?.encoding : undefined;
}

function withBody<T extends Body>(response: ApiResponse, body: T): ApiResponse & { body: T } {
  const { 'content-encoding': coding, 'content-length': _length, ...headers } = response.headers;
  return {
    ...response,
    headers: coding && coding !== 'gzip' ? { ...headers, 'content-encoding': coding } : headers,
    body,
  };
}

function inflated({ headers, body, meter }: ApiResponse, chunkSize = INFLATED_BYTES.answer): Body {
  return headers['content-encoding'] === 'gzip' ? gunzip(body, chunkSize, meter) : body;
}

/** Whether it is a gzip body that is all there, and that says in its last four bytes that it inflates to little. */
export function inflatesAtOnce({ headers, body }: ApiResponse, limit: number): boolean {
  const states = headers['content-encoding'] === 'gzip' && Buffer.isBuffer(body) && body.length >= 4;
  return states && body.readUInt32LE(body.length - 4) <= Math.min(limit, INFLATED_AT_ONCE_BYTES);
}

export function inflateAtOnce(response: ApiResponse): ApiResponse & { body: Buffer } {
  const body = response.body as Buffer;
  const size = body.readUInt32LE(body.length - 4);
  if (response.meter) noteGarbage(size, 'minor');
  try {
    const whole = gunzipSync(body, { chunkSize: size + 64, maxOutputLength: INFLATED_AT_ONCE_BYTES });
    return withBody(response, takeFromEngine(whole));
  } catch {
    throw malformed('its gzip stream is damaged');
  }
}

/** Inflates no faster than it is read, so a body that inflates without end meets the reader's limits. */
async function* gunzip(body: Body, chunkSize: number, meter: Meter | undefined): AsyncGenerator<Buffer> {
  await meter?.step();
  const inflater = createGunzip({ chunkSize });
  // One buffer is being filled while the last waits for the reader.
  meter?.hold(inflater, 2 * chunkSize + ZLIB_STATE_BYTES);
  try {
    for await (const chunk of pipeline(Buffer.isBuffer(body) ? [body] : body, inflater, () => {})) {
      await meter?.step();
      yield chunk;
    }
  } catch (error) {
    throw (error as NodeJS.ErrnoException).code?.startsWith?.('Z_') ? malformed('its gzip stream is damaged') : error;
  } finally {
    meter?.hold(inflater, 0);
  }
}

/** Undefined where the hub cannot read the body. */
export function objectIn<T>(
  message: { headers: Headers; body: Buffer },
  read: (object: RawObject) => T,
): T | undefined {
  const format = formatOf(header(message.headers, 'content-type'));
  try {
    return format && read(readObject(format.encoding, message.body));
  } catch {
    return undefined;
  }
}
