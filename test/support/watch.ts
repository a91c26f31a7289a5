import type { IncomingMessage } from 'node:http';

export interface SeenEvent {
  type: string;
  /** Parsed in a JSON watch; absent in a protobuf one. */
  object: any;
  /** The line, or the frame without its length. */
  bytes: Buffer;
}

/** An open watch, as a queue of its events. */
export class Watch {
  /** Every event so far, taken or not. */
  readonly events: SeenEvent[] = [];
  /** Resolves when the response ends: to nothing where it ended cleanly, else to the error. */
  readonly ended: Promise<Error | undefined>;
  open = true;
  private taken = 0;
  private wake = () => {};

  constructor(readonly response: IncomingMessage) {
    const take = response.headers['content-type']?.includes('protobuf') ? takeFrame : takeLine;
    let rest: Buffer = Buffer.alloc(0);
    response.on('data', (chunk) => {
      rest = Buffer.concat([rest, chunk]);
      for (let next = take(rest); next; next = take(rest)) {
        this.events.push(next.event);
        rest = rest.subarray(next.length);
      }
      this.wake();
    });
    this.ended = new Promise((resolve) => {
      response.on('error', () => {});
      response.on('close', () => {
        this.open = false;
        this.wake();
        resolve(response.complete ? undefined : new Error('the watch was cut short'));
      });
    });
  }

  get headers() {
    return this.response.headers;
  }

  /** The next event that is `wanted`, passing over the others. Throws where the watch ends first. */
  async next(wanted: (event: SeenEvent) => unknown = () => true, timeout = 60_000) {
    const deadline = performance.now() + timeout;
    for (;;) {
      while (this.taken < this.events.length) {
        const event = this.events[this.taken++];
        if (wanted(event)) return event;
      }
      if (!this.open || performance.now() >= deadline) {
        const seen = this.events.slice(-5).map((event) => event.bytes.toString().slice(0, 300));
        throw new Error(`the watch ${this.open ? 'timed out' : 'ended'} before ${wanted}, after:\n${seen.join('\n')}`);
      }
      await new Promise<void>((resolve) => {
        const timer = setTimeout(resolve, deadline - performance.now());
        this.wake = () => resolve(clearTimeout(timer));
      });
    }
  }

  /** The next events, up to and including the `last`. */
  async until(last: (event: SeenEvent) => unknown, timeout?: number) {
    const from = this.taken;
    await this.next(last, timeout);
    return this.events.slice(from, this.taken);
  }

  close() {
    this.response.destroy();
  }
}

function takeLine(buffer: Buffer) {
  const length = buffer.indexOf('\n') + 1;
  if (length === 0) return undefined;
  const bytes = buffer.subarray(0, length);
  return { length, event: { ...JSON.parse(bytes.toString()), bytes } };
}

function takeFrame(buffer: Buffer) {
  if (buffer.length < 4 || buffer.length < 4 + buffer.readUInt32BE()) return undefined;
  const bytes = buffer.subarray(4, 4 + buffer.readUInt32BE());
  // The event's type is its first field: a tag, a one-byte length and the text.
  return { length: 4 + bytes.length, event: { type: bytes.toString('utf8', 2, 2 + bytes[1]), bytes } as SeenEvent };
}
