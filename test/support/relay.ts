import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { Writable } from 'node:stream';
import { freePort } from './scratch.ts';

type Direction = 'up' | 'down';

/** A TCP relay that stands for the uplink, and fails as uplinks do. `down` is from the server to the client. */
export class Relay {
  /** Delivered since the start or `resetCounts`. */
  bytes = { up: 0, down: 0 };
  /** Accepted since the start or `resetCounts`. */
  connections = 0;
  private readonly clients = new Set<Socket>();
  private readonly server = createServer({ allowHalfOpen: true, noDelay: true }, (client) => this.accept(client));
  private mode: 'pass' | 'reset' | 'hole' = 'pass';
  private held: (() => void)[] = [];
  private cut?: { remaining: number; fail: () => void };
  private shaping = { delay: 0, bitsPerSecond: Number.POSITIVE_INFINITY };
  private readonly busyUntil = { up: 0, down: 0 };

  constructor(
    readonly port: number,
    /** A URL, or a Unix socket's path. A change applies to new connections. */
    public target: string,
  ) {}

  get url() {
    return `https://127.0.0.1:${this.port}`;
  }

  get openConnections() {
    return this.clients.size;
  }

  resetCounts() {
    this.bytes = { up: 0, down: 0 };
    this.connections = 0;
  }

  /** Resets open connections and refuses new ones. */
  refuse() {
    this.refuseNew();
    this.dropConnections();
  }

  /** Refuses new connections, as a full NAT table does. Open ones work. */
  refuseNew() {
    this.server.close();
  }

  /** Resets open connections, and new ones as soon as they are accepted. */
  reset() {
    this.mode = 'reset';
    this.dropConnections();
  }

  /** Resets open connections once; new ones work. */
  dropConnections() {
    for (const client of this.clients) abort(client);
  }

  /** Nothing passes and nothing closes. What was sent meanwhile arrives after `restore`, as TCP would resend it. */
  blackHole() {
    this.mode = 'hole';
  }

  /** Lets so many more bytes through to clients, then fails in the given way. */
  cutAfter(bytes: number, how: 'refuse' | 'reset' | 'blackHole' | 'dropConnections' = 'reset') {
    this.cut = { remaining: bytes, fail: () => this[how]() };
  }

  /** `delay` is one way, in ms. All connections share the bandwidth. With no argument the link is fast again. */
  shape({ delay = 0, bitsPerSecond = Number.POSITIVE_INFINITY } = {}) {
    this.shaping = { delay, bitsPerSecond };
  }

  /** Ends any failure. */
  async restore() {
    this.mode = 'pass';
    this.cut = undefined;
    for (const resume of this.held.splice(0)) resume();
    if (!this.server.listening) await once(this.server.listen(this.port, '127.0.0.1'), 'listening');
  }

  close() {
    this.refuse();
  }

  private accept(client: Socket) {
    this.connections++;
    client.on('error', () => {});
    if (this.mode === 'reset') return abort(client);
    const address = this.target.startsWith('/')
      ? { path: this.target }
      : { host: '127.0.0.1', port: Number(new URL(this.target).port) };
    const server = connect({ ...address, allowHalfOpen: true, noDelay: true });
    this.clients.add(client);
    client.on('close', () => {
      this.clients.delete(client);
      if (!client.readableEnded || !client.writableFinished) server.destroy();
    });
    server.on('error', () => this.whenPassing(() => abort(client)));
    client.pipe(this.lane('up', server));
    server.pipe(this.lane('down', client));
  }

  private whenPassing(action: () => void) {
    if (this.mode === 'hole') this.held.push(action);
    else action();
  }

  /** One direction of one connection. It takes a packet at a time, so that a limited link is shared fairly. */
  private lane(direction: Direction, to: Socket) {
    let travelling = Promise.resolve();
    const travel = (arrive: () => unknown) => {
      const arrival = performance.now() + this.shaping.delay;
      travelling = travelling.then(async () => {
        await reach(arrival);
        await arrive();
      });
    };
    const send = async (chunk: Buffer) => {
      const size = Number.isFinite(this.shaping.bitsPerSecond) ? 1400 : chunk.length;
      for (let at = 0; at < chunk.length && !to.destroyed; at += size) {
        const packet = chunk.subarray(at, at + size);
        const sending = (packet.length * 8000) / this.shaping.bitsPerSecond;
        this.busyUntil[direction] = Math.max(this.busyUntil[direction], performance.now()) + sending;
        await reach(this.busyUntil[direction]);
        travel(() => this.deliver(direction, to, packet));
      }
      if (this.shaping.delay === 0 || this.mode === 'hole') await travelling;
    };
    return new Writable({
      write: (chunk, _, done) => void send(chunk).then(() => done()),
      final: () => travel(() => this.whenPassing(() => to.end())),
    });
  }

  private async deliver(direction: Direction, to: Socket, packet: Buffer): Promise<void> {
    await new Promise<void>((resolve) => this.whenPassing(resolve));
    if (to.destroyed) return;
    const cut = direction === 'down' ? this.cut : undefined;
    const part = packet.subarray(0, cut?.remaining);
    this.bytes[direction] += part.length;
    if (cut) cut.remaining -= part.length;
    await new Promise((resolve) => to.write(part, resolve));
    if (cut?.remaining === 0 && this.cut === cut) {
      this.cut = undefined;
      cut.fail();
    }
    if (part.length < packet.length) await this.deliver(direction, to, packet.subarray(part.length));
  }
}

/** A socket that is already shutting down cannot be reset. */
function abort(socket: Socket) {
  if (socket.writableEnded) socket.destroy();
  else socket.resetAndDestroy();
}

async function reach(time: number) {
  if (time > performance.now()) await new Promise((resolve) => setTimeout(resolve, time - performance.now()));
}

export async function startRelay(target: string) {
  const relay = new Relay(await freePort(), target);
  await relay.restore();
  return relay;
}
