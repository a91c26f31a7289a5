import { once } from 'node:events';
import { isIP } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { hostPort } from '../base/net.ts';
import { Notifier } from '../base/notifier.ts';
import type { Log } from '../base/telemetry.ts';
import type { LocalPod } from '../filtering/api.ts';
import { MAX_PODS, type ReportedStatus } from '../pods/reported-status.ts';
import type { Records } from '../store/table.ts';
import { frame, framesIn } from './frames.ts';
import type { Member } from './members.ts';
import type { SiteRequest } from './port.ts';
import { dial } from './session.ts';
import type { NodeTrust } from './trust.ts';

export const PODS_PATH = '/outpost/v1/pods';
const SILENT_MS = 15_000;
const DIAL_MS = 1500;
const REDIAL_MS = 500;
/** kubelet reports its pods in bursts. It is also the most often that a peer's reports are taken. */
const REPORT_EVERY_MS = 200;
const MAX_REPORT_BYTES = 1 << 20;

/** What a hub tells its peers. */
interface PodReport {
  /** By `NAMESPACE/NAME`. */
  readonly pods: Readonly<Record<string, LocalPod>>;
  /** The cluster may be wrong about them, even if the peer itself has had no outage. */
  readonly overriding: boolean;
}

/** Stored by address: which node answered there, and whether it has ever reported. */
export interface KnownPeer {
  readonly name: string;
  readonly heard: boolean;
}

export interface PeerParts {
  readonly nodeName: string;
  readonly trust: NodeTrust;
  readonly known: Records<KnownPeer>;
  readonly log: Log;
}

/** Listens to one other hub of the site. It notifies of each change in its name, state or report. */
export class Peer extends Notifier {
  readonly member: Member;
  /** `unknown` until it has been heard, or missed for long enough. */
  state: 'unknown' | 'live' | 'silent' = 'unknown';
  problem: string | undefined;
  /** Only while it is live. */
  report: PodReport | undefined;
  readonly #parts: PeerParts;
  readonly #closing = new AbortController();
  readonly #silence = setTimeout(() => this.#enter('silent', undefined), SILENT_MS).unref();

  constructor(member: Member, parts: PeerParts) {
    super();
    this.member = member;
    this.#parts = parts;
    void this.#run();
  }

  get name(): string | undefined {
    return this.member.name ?? this.#known?.name;
  }

  /** A peer that was never heard may just be behind a firewall, so only one that was counts as missed. */
  get isMissed(): boolean {
    return this.state === 'silent' && this.#known?.heard === true && this.#known.name === this.name;
  }

  close(): void {
    this.#closing.abort();
    clearTimeout(this.#silence);
  }

  get #known(): KnownPeer | undefined {
    return this.#parts.known.get(hostPort(this.member));
  }

  async #run(): Promise<void> {
    const { signal } = this.#closing;
    while (!signal.aborted) {
      await this.#listen().catch(({ message }: Error) => {
        this.problem = message;
      });
      await sleep(REDIAL_MS, undefined, { signal, ref: false }).catch(() => {});
    }
  }

  async #listen(): Promise<void> {
    const { trust, nodeName } = this.#parts;
    const session = await dial(this.member, trust, AbortSignal.timeout(DIAL_MS));
    try {
      this.#remember(session.name, false);
      // All nodes of a site may be given the same list.
      if (session.name === nodeName) return this.close();
      const { status, body } = await session.get(PODS_PATH, {}, this.#closing.signal);
      if (status !== 200) throw new Error(`it answers ${status}: this node may not be among its peers`);
      session.onChange(() => this.state === 'live' && this.#silence.refresh());
      for await (const frames of framesIn(body, MAX_REPORT_BYTES)) {
        const last = frames.findLast(({ kind }) => kind === 'pods');
        if (!last) continue;
        const report = checked(JSON.parse(last.content.toString()));
        this.#remember(session.name, true);
        this.#silence.refresh();
        this.problem = undefined;
        this.#enter('live', report);
        await sleep(REPORT_EVERY_MS);
      }
      throw new Error('it closed the connection');
    } finally {
      session.close();
    }
  }

  #remember(name: string, heard: boolean): void {
    const known = this.#known;
    if (known?.name === name && (known.heard || !heard)) return;
    this.#parts.known.set(hostPort(this.member), { name, heard });
    this.notify();
  }

  #enter(state: 'live' | 'silent', report: PodReport | undefined): void {
    const fields = { peer: this.name, address: hostPort(this.member), why: this.problem };
    if (state !== this.state && state === 'live') this.#parts.log.info(fields, 'a peer is live');
    else if (state !== this.state) this.#parts.log.warn(fields, 'a peer is silent');
    this.state = state;
    this.report = report;
    this.notify();
  }
}

/** Only a pod's UID, addresses and readiness are taken: what the peer's kubelet could also tell the cluster. */
function checked({ pods, overriding }: PodReport): PodReport {
  const entries = Object.entries(pods).slice(0, MAX_PODS);
  const parts = entries.map(([key, { uid, ips, ready }]): [string, LocalPod] => [
    key.slice(0, 320),
    {
      uid: typeof uid === 'string' ? uid.slice(0, 64) : undefined,
      ips: ips?.slice(0, 2).filter(isPodAddress),
      ready: typeof ready === 'boolean' ? ready : undefined,
    },
  ]);
  return { pods: Object.fromEntries(parts), overriding: overriding === true };
}

/** The server refuses unspecified, loopback and link-local addresses in an EndpointSlice. On this node they are others'. */
function isPodAddress(ip: unknown): boolean {
  return (
    typeof ip === 'string' && isIP(ip) !== 0 && !/^(0\.|127\.|169\.254\.|224\.0\.0\.|[0:]|fe[89ab]|ff)|%/i.test(ip)
  );
}

/** Tells a peer what kubelet reports of this node's pods, now and after each change, until it leaves. */
export async function servePods({ stream, signal }: SiteRequest, reported: ReportedStatus | undefined): Promise<void> {
  let changed = true;
  let wake = (): void => {};
  const alert = (): void => {
    changed = true;
    wake();
  };
  const stop = reported?.reports.onChange(alert);
  signal.addEventListener('abort', alert);
  try {
    stream.respond({ ':status': 200 });
    while (!signal.aborted) {
      changed = false;
      const pods = [...(reported?.pods ?? [])].map(([key, { uid, ips, ready }]) => [key, { uid, ips, ready }]);
      const report: PodReport = { pods: Object.fromEntries(pods), overriding: reported?.overriding ?? false };
      if (!stream.write(frame('pods', Buffer.from(JSON.stringify(report))))) await once(stream, 'drain', { signal });
      await sleep(REPORT_EVERY_MS);
      if (!changed) await new Promise<void>((resolve) => (wake = resolve));
    }
  } finally {
    stop?.();
  }
}
