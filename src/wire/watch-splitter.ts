import type { Body, Meter } from '../kube/body.ts';
import { type Status, StatusError } from '../kube/status.ts';
import { Carry, join, type Unfinished } from './carry.ts';
import type { Encoding } from './encoding.ts';
import { JsonCursor, OPEN_OBJECT } from './json/cursor.ts';
import { JsonScanner } from './json/scanner.ts';
import { checkSize, malformed } from './malformed.ts';
import { FieldCursor } from './protobuf/cursor.ts';
import { openEnvelope } from './protobuf/envelope.ts';
import { RawObject } from './raw-object.ts';
import { EVENT_TYPES, UnreadableEvent, WatchEvent } from './watch.ts';

interface Splitter {
  push(chunk: Buffer, events: WatchEvent[]): void;
  readonly midEvent: boolean;
  /** How many of the stream's bytes went into the events so far. */
  readonly taken: number;
}

/** Each event comes with the chunk that completes it. From a fault on, the bytes come as `UnreadableEvent`s. */
export async function* splitWatch(encoding: Encoding, body: Body, meter?: Meter): AsyncGenerator<WatchEvent[]> {
  const splitter: Splitter = encoding === 'json' ? new JsonSplitter() : new ProtobufSplitter();
  const chunks = Buffer.isBuffer(body) ? [body].values() : body[Symbol.asyncIterator]();
  let received = 0;
  /** What has come since the end of the last event. */
  let rest: Buffer[] = [];
  let fault: Status | undefined;

  /** Outside the generator, whose variables would keep the last chunk in memory while the watch is quiet. */
  async function split(): Promise<WatchEvent[] | undefined> {
    const { done, value: chunk } = await chunks.next();
    if (done) return undefined;
    const events: WatchEvent[] = [];
    received += chunk.length;
    try {
      if (!fault) splitter.push(chunk, events);
    } catch (error) {
      if (!(error instanceof StatusError)) throw error;
      fault = error.status;
    }
    if (events.length === 0) rest.push(chunk);
    else rest = received === splitter.taken ? [] : [chunk.subarray(splitter.taken - received)];
    if (fault) events.push(new UnreadableEvent(encoding, fault, join(rest.splice(0))));
    meter?.hold(splitter, fault ? 0 : received - splitter.taken);
    return events;
  }

  try {
    for (let events = await split(); events; events = await split()) if (events.length > 0) yield events;
  } finally {
    meter?.hold(splitter, 0);
    await chunks.return?.();
  }
  if (fault || !splitter.midEvent) return;
  yield [new UnreadableEvent(encoding, malformed('it ends in the middle of an event').status, join(rest))];
}

class JsonSplitter implements Splitter {
  taken = 0;
  readonly #scanner = new JsonScanner();
  readonly #carry = new Carry();
  /** Where the event's last nested value starts and ends, counted from the end of the event before. */
  #nestedStart = 0;
  #nestedEnd = 0;

  get midEvent(): boolean {
    return this.#scanner.depth > 0;
  }

  push(chunk: Buffer, events: WatchEvent[]): void {
    const scanner = this.#scanner;
    let taken = 0;
    for (let at = scanner.next(chunk, 0, 2); at >= 0; at = scanner.next(chunk, at, 2)) {
      const offset = this.#carry.size + at - taken;
      if (scanner.depth === 2) this.#nestedStart = offset - 1;
      else if (scanner.depth === 1) this.#nestedEnd = offset;
      else {
        const ended = chunk[at] === 0x0a;
        if (ended) at++;
        const frame = this.#carry.take(chunk.subarray(taken, at));
        events.push(this.#event(frame, ended));
        this.taken += frame.length;
        taken = at;
      }
    }
    if (taken < chunk.length) this.#carry.add(chunk.subarray(taken));
  }

  #event(frame: Buffer, ended: boolean): WatchEvent {
    let type = '';
    let object: RawObject | undefined;
    for (const member = new JsonCursor(frame); member.next();) {
      if (member.is('type')) type = member.string();
      else if (member.is('object') && frame[member.start] === OPEN_OBJECT) {
        if (member.start === this.#nestedStart) member.end = this.#nestedEnd;
        object = new RawObject('json', frame.subarray(member.start, member.end));
      }
    }
    return eventOf(type, object, ended && frame[0] === OPEN_OBJECT ? frame : undefined);
  }
}

const LENGTH_BYTES = 4;

class ProtobufSplitter implements Splitter {
  taken = 0;
  readonly #carry = new Carry();

  get midEvent(): boolean {
    return this.#carry.size > 0;
  }

  push(chunk: Buffer, events: WatchEvent[]): void {
    this.#carry.resume(chunk, (bytes, from) => this.#split(bytes, from, events));
  }

  #split(bytes: Buffer, from: number, events: WatchEvent[]): Unfinished | undefined {
    for (let at = from; at < bytes.length;) {
      const size = LENGTH_BYTES + (at + LENGTH_BYTES <= bytes.length ? bytes.readUInt32BE(at) : 0);
      if (at + size > bytes.length) return { start: at, size };
      checkSize('an object', size);
      events.push(protobufEvent(bytes.subarray(at, at + size)));
      this.taken += size;
      at += size;
    }
    return undefined;
  }
}

function protobufEvent(frame: Buffer): WatchEvent {
  let type = '';
  let object: RawObject | undefined;
  for (const field = new FieldCursor(frame, LENGTH_BYTES); field.next();) {
    if (field.number === 1) type = field.string();
    const extension = field.number === 2 ? field.message() : undefined;
    if (!extension?.find(1)) continue;
    const envelope = openEnvelope(frame, extension.start, extension.end);
    object = new RawObject('protobuf', envelope.content, envelope.type);
  }
  return eventOf(type, object, frame);
}

function eventOf(name: string, object: RawObject | undefined, frame: Buffer | undefined): WatchEvent {
  const type = EVENT_TYPES.find((known) => known === name);
  if (!type || !object) throw malformed('a watch event lacks a known type or an object');
  return new WatchEvent(type, object, frame);
}
