import { keepShape } from '../base/runtime-tuning.ts';
import type { ApiResponse } from '../kube/handler.ts';
import { failure, type Status } from '../kube/status.ts';
import { join } from './carry.ts';
import { contentTypeOf, type Encoding, type TypeMeta } from './encoding.ts';
import { fields } from './fields.ts';
import type { Plain } from './plain.ts';
import { FieldWriter } from './protobuf/writer.ts';
import { RawObject } from './raw-object.ts';

export const EVENT_TYPES = ['ADDED', 'MODIFIED', 'DELETED', 'BOOKMARK', 'ERROR'] as const;
export type EventType = (typeof EVENT_TYPES)[number];

const INITIAL_EVENTS_END = 'k8s.io/initial-events-end';
const CHUNK_BYTES = 128 << 10;
const DONE = { done: true, value: undefined } as const;
const JSON_END = Buffer.from('}\n');
const NO_LENGTH = Buffer.alloc(4);
const annotations = fields<{ metadata?: { annotations?: Record<string, string> } }>(['metadata.annotations']);
const whole = fields<Partial<Status>>(['']);

export class WatchEvent {
  readonly type: EventType;
  readonly object: RawObject;
  /** The object that this event replaced, where a view in memory has taken it. */
  previous: RawObject | undefined;
  #frame: Buffer | undefined;

  /** `frame` is for an event that arrived as bytes. */
  constructor(type: EventType, object: RawObject, frame?: Buffer) {
    this.type = type;
    this.object = object;
    this.#frame = frame;
  }

  /** The event on the wire, made once however many readers it has. */
  get frame(): Buffer {
    this.#frame ??= this.object.encoding === 'json' ? jsonFrame(this) : protobufFrame(this);
    return this.#frame;
  }
}

/**
 * Bytes of a watch that are not events. Once one has come, only more of them follow. To a reader of events each is an
 * ERROR with a 502; on the wire it is the server's bytes.
 */
export class UnreadableEvent extends WatchEvent {
  constructor(encoding: Encoding, why: Status, bytes: Buffer) {
    super('ERROR', errorEvent(encoding, why).object, bytes);
  }
}

/**
 * A watch as events, a batch for each network chunk. It is read once, as events or as bytes. A batch is emptied when
 * the next is asked for: each stage's generator would keep its last one in memory for as long as the watch is quiet.
 * For the same reason, a generator must not put an event in a variable of its own.
 */
export class WatchBody implements AsyncIterable<Buffer> {
  readonly encoding: Encoding;
  readonly events: AsyncIterable<WatchEvent[]>;

  constructor(encoding: Encoding, events: AsyncIterable<WatchEvent[]>) {
    this.encoding = encoding;
    this.events = { [Symbol.asyncIterator]: (): AsyncIterator<WatchEvent[]> => emptying(events) };
  }

  [Symbol.asyncIterator](): AsyncIterator<Buffer> {
    const batches = this.events[Symbol.asyncIterator]();
    let batch: WatchEvent[] = [];
    return {
      async next(): Promise<IteratorResult<Buffer>> {
        while (batch.length === 0) {
          const result = await batches.next();
          if (result.done) return DONE;
          batch = [...result.value];
        }
        return { done: false, value: takeFrames(batch) };
      },
      return: (): Promise<typeof DONE> => stop(batches),
    };
  }
}

function emptying(events: AsyncIterable<WatchEvent[]>): AsyncIterator<WatchEvent[]> {
  const batches = events[Symbol.asyncIterator]();
  let last: WatchEvent[] = [];
  const note = (result: IteratorResult<WatchEvent[]>): IteratorResult<WatchEvent[]> => {
    if (!result.done) last = result.value;
    return result;
  };
  return {
    next(): Promise<IteratorResult<WatchEvent[]>> {
      // In this order, since the generator may look at its batch once more as it goes on.
      const next = batches.next();
      last.length = 0;
      return next.then(note);
    },
    return: (): Promise<typeof DONE> => stop(batches),
  };
}

async function stop(batches: AsyncIterator<WatchEvent[]>): Promise<typeof DONE> {
  await batches.return?.();
  return DONE;
}

/** Takes events off the front of a batch, up to about one chunk's worth. */
function takeFrames(batch: WatchEvent[]): Buffer {
  const frames: Buffer[] = [];
  let size = 0;
  for (const { frame } of batch) {
    // A large frame goes alone, so that it is not copied for each of its readers.
    size += frame.length;
    if (size > CHUNK_BYTES && frames.length > 0) break;
    frames.push(frame);
  }
  batch.splice(0, frames.length);
  return join(frames);
}

/** A watch of the hub's own making. With a single batch it ends after that. */
export function watchResponse(encoding: Encoding, events: AsyncIterable<WatchEvent[]> | WatchEvent[]): ApiResponse {
  const body = new WatchBody(encoding, Array.isArray(events) ? only(events) : events);
  return { status: 200, headers: { 'content-type': contentTypeOf(encoding, 'watch') }, body };
}

async function* only(batch: WatchEvent[]): AsyncGenerator<WatchEvent[]> {
  yield [...batch];
}

export function bookmark(
  encoding: Encoding,
  type: TypeMeta,
  resourceVersion: string,
  initialEventsEnd = false,
): WatchEvent {
  const metadata = { resourceVersion, ...(initialEventsEnd && { annotations: { [INITIAL_EVENTS_END]: 'true' } }) };
  return new WatchEvent('BOOKMARK', encode(encoding, type, { metadata }));
}

/** Whether this is the bookmark that ends a streaming list. */
export function endsInitialEvents({ type, object }: WatchEvent): boolean {
  return type === 'BOOKMARK' && annotations.read(object).metadata?.annotations?.[INITIAL_EVENTS_END] === 'true';
}

export function errorEvent(encoding: Encoding, { apiVersion, kind, ...status }: Status): WatchEvent {
  return new WatchEvent('ERROR', encode(encoding, { apiVersion, kind }, status));
}

/** The 410 that makes a client list again. */
export function expiredEvent(encoding: Encoding, why: string): WatchEvent {
  return errorEvent(encoding, failure(410, 'Expired', why));
}

export function readStatus(object: RawObject): Status {
  const defaults = { metadata: {}, status: 'Failure', message: '', reason: '', code: 0 } as const;
  return { kind: 'Status', apiVersion: 'v1', ...defaults, ...whole.read(object) };
}

function encode(encoding: Encoding, type: TypeMeta, content: Plain): RawObject {
  if (encoding === 'protobuf') return new RawObject(encoding, Buffer.alloc(0), type).patched({}, content);
  const text = JSON.stringify({ kind: type.kind, apiVersion: type.apiVersion, ...content });
  return new RawObject(encoding, Buffer.from(text), type);
}

function jsonFrame({ type, object }: WatchEvent): Buffer {
  return Buffer.concat([Buffer.from(`{"type":"${type}","object":`), ...object.typed(), JSON_END]);
}

function protobufFrame({ type, object }: WatchEvent): Buffer {
  const out = new FieldWriter(object.bytes.length + 192).raw(NO_LENGTH).string(1, type);
  const { written } = out.message(2, () =>
    out.message(1, () => object.typed().reduce((to, piece) => to.raw(piece), out)),
  );
  written.writeUInt32BE(written.length - NO_LENGTH.length);
  return written;
}

keepShape(new WatchEvent('ADDED', new RawObject('json', Buffer.alloc(0))));
