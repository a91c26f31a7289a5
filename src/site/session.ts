import { once } from 'node:events';
import { type ClientHttp2Session, type ClientHttp2Stream, connect as connectHttp2 } from 'node:http2';
import { connect, type TLSSocket } from 'node:tls';
import { Notifier } from '../base/notifier.ts';
import type { Headers } from '../kube/handler.ts';
import type { Member } from './members.ts';
import type { NodeTrust } from './trust.ts';

/** In seconds of silence: when to ping, and when to give up. Pings to a hub beyond the LAN cost the uplink. */
const NEAR = { ping: 2, dead: 5 };
const FAR = { ping: 20, dead: 30 };
/** The other hub's port closes a connection that sends it nothing, however much it is sent. */
const PING_AT_LEAST_EVERY = 20;
const NEAR_RTT_MS = 10;
const PINGS_TO_JUDGE = 5;
const STREAM_WINDOW = 512 << 10;

export interface SiteAnswer {
  readonly status: number;
  readonly headers: Headers;
  /** It may end early without an error, so what it carries has to show its own end. */
  readonly body: ClientHttp2Stream;
}

/** Connects to another hub, and sends nothing before that has proved to be the node that is expected. */
export async function dial(member: Member, trust: NodeTrust, signal: AbortSignal): Promise<SiteSession> {
  const { host, port } = member;
  const socket = connect({
    host,
    port,
    secureContext: trust.context,
    ALPNProtocols: ['h2'],
    rejectUnauthorized: false,
  });
  try {
    await once(
      socket.setNoDelay().on('error', () => socket.destroy()),
      'secureConnect',
      { signal },
    );
    const { name } = trust.identify(socket);
    if (member.name && name !== member.name) throw new Error(`it is ${name}, not ${member.name}`);
    return new SiteSession(socket, name);
  } catch (error) {
    socket.destroy();
    throw signal.aborted ? new Error('it does not answer') : error;
  }
}

/** One HTTP/2 connection to another hub. It notifies each second in which it has heard something, and ends in silence. */
export class SiteSession extends Notifier {
  readonly name: string;
  readonly #socket: TLSSocket;
  readonly #session: ClientHttp2Session;
  readonly #timer = setInterval(() => this.#tick(), 1000).unref();
  #bytesRead = 0;
  /** Counted in ticks, so that a hub which is short of CPU blames nobody else. */
  #quiet = 0;
  #pings = 0;
  #sincePing = 0;
  #rttMs = Number.POSITIVE_INFINITY;

  constructor(socket: TLSSocket, name: string) {
    super();
    this.name = name;
    this.#socket = socket;
    const settings = { enablePush: false, initialWindowSize: STREAM_WINDOW };
    this.#session = connectHttp2('https://hub', { createConnection: () => socket, settings })
      .once('connect', () => this.isOpen && this.#session.setLocalWindowSize(4 * STREAM_WINDOW))
      .on('error', () => this.close())
      .on('close', () => this.close());
  }

  get isOpen(): boolean {
    return !this.#session.closed && !this.#session.destroyed;
  }

  /** The signal ends the answer too. */
  async get(path: string, headers: Headers, signal: AbortSignal): Promise<SiteAnswer> {
    const body = this.#session.request({ ...headers, ':path': path }, { signal }).on('error', () => {});
    return new Promise((resolve, reject) => {
      body.once('response', ({ ':status': status = 0, ...rest }) => resolve({ status, headers: rest, body }));
      body.once('close', () => reject(new Error('it closed the connection, or fell silent; its own log may say why')));
    });
  }

  close(): void {
    clearInterval(this.#timer);
    this.#session.destroy();
    this.#socket.destroy();
  }

  #tick(): void {
    const heard = this.#socket.bytesRead > this.#bytesRead;
    this.#bytesRead = this.#socket.bytesRead;
    this.#quiet = heard ? 0 : this.#quiet + 1;
    if (heard) this.notify();
    const { ping, dead } = this.#pings < PINGS_TO_JUDGE || this.#rttMs < NEAR_RTT_MS ? NEAR : FAR;
    if (this.#quiet >= dead || !this.isOpen) this.close();
    else if (++this.#sincePing >= PING_AT_LEAST_EVERY || this.#quiet === ping) {
      this.#sincePing = 0;
      this.#session.ping((error, ms) => {
        if (error) return;
        this.#pings++;
        this.#rttMs = Math.min(this.#rttMs, ms);
      });
    }
  }
}
