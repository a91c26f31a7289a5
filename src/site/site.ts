import type { Clock } from '../base/clock.ts';
import { hostPort } from '../base/net.ts';
import { Notifier } from '../base/notifier.ts';
import type { Log, Metric } from '../base/telemetry.ts';
import type { Source, SourceTarget } from '../cache/shared/shared-view.ts';
import type { LocalPod } from '../filtering/api.ts';
import type { Credentials } from '../host/credentials/credentials.ts';
import type { KeyPair } from '../host/pki/key-pair.ts';
import { qualifiedName } from '../kube/request.ts';
import type { OutageTracker } from '../pods/outage.ts';
import type { ReportedStatus } from '../pods/reported-status.ts';
import type { Records, Tables } from '../store/table.ts';
import type { Upstream } from '../upstream/upstream.ts';
import { Follower } from './follower.ts';
import { Leader, type LeaderParts } from './leader.ts';
import { Leaders } from './leaders.ts';
import { type Member, spellMember } from './members.ts';
import { MissedPeers } from './missed-peers.ts';
import { type KnownPeer, Peer, PODS_PATH, servePods } from './peers.ts';
import { decline, SitePort, type SiteRequest } from './port.ts';
import { type SiteReport, siteMetrics } from './report.ts';
import { Roster, type RosterSettings } from './roster.ts';
import { NodeTrust } from './trust.ts';

/** How much older than the server's last answer the time on disk may be. */
const SAVE_TIME_MS = 3_600_000;

export interface SiteOptions extends RosterSettings {
  readonly nodeName: string;
  readonly nodeIp?: string | undefined;
  readonly serveFollowers: boolean;
  readonly credentials: Credentials;
  readonly log: Log;
  readonly clock: Clock;
}

export interface SiteParts {
  readonly tables: Tables;
  readonly upstream: Upstream;
  readonly reported: ReportedStatus | undefined;
  readonly outage: OutageTracker | undefined;
}

/**
 * This hub's dealings with other hubs: as a peer, a follower and a leader. With no roster and no leader it opens no port
 * and runs no timer. It notifies when `peerPods` changes.
 */
export class Site extends Notifier {
  readonly roster: Roster;
  /** The filters' input of that name. */
  peerPods: ReadonlyMap<string, LocalPod> = new Map();
  readonly #options: SiteOptions;
  readonly #parts: SiteParts;
  readonly #trust: NodeTrust;
  readonly #leaders: Leaders;
  readonly #times: Records<number>;
  readonly #known: Records<KnownPeer>;
  readonly #followers = new Set<Follower>();
  readonly #bytes = { received: 0, plain: 0 };
  /** By `spellMember`. */
  readonly #peers = new Map<string, Peer>();
  #shared: LeaderParts['shared'] | undefined;
  #leader: Leader | undefined;
  #port: SitePort | undefined;
  #missed: MissedPeers | undefined;

  constructor(options: SiteOptions, parts: SiteParts) {
    super();
    const { credentials, log } = options;
    this.#options = options;
    this.#parts = parts;
    this.#times = parts.tables.table('site-time');
    this.#known = parts.tables.table('site-peers');
    this.roster = new Roster(options, parts.tables.table('site-roster'));
    this.#trust = new NodeTrust({
      cluster: credentials.cluster,
      certificate: (): KeyPair | undefined => credentials.certificate(),
      serverTime: (): number => this.#serverTime(),
    });
    this.#leaders = new Leaders(this.#trust, log);
  }

  /** `shared` answers from this hub's shared views, where it has any. */
  start(shared: LeaderParts['shared'] | undefined): void {
    const { reported, outage } = this.#parts;
    this.#shared = shared;
    this.roster.onChange(() => this.#arrange());
    for (const source of [reported, outage]) source?.onChange(() => this.#publishPods());
    this.#arrange();
  }

  get hasLeaders(): boolean {
    return this.#leaders.all.length > 0;
  }

  /** Where a shared view is filled from. */
  readonly sourceFor = (target: SourceTarget): Source => {
    const { nodeLink: link } = this.#parts.upstream;
    const follower = new Follower(target, {
      leaders: this.#leaders,
      link,
      clock: this.#options.clock,
      bytes: this.#bytes,
    });
    this.#followers.add(follower);
    target.signal.addEventListener('abort', () => this.#followers.delete(follower));
    return follower;
  };

  /** Undefined for a hub that has nothing to do with others. */
  report(): SiteReport | undefined {
    const { pool, forbidden } = this.roster;
    if (!this.#port && this.#leaders.all.length === 0 && forbidden.size === 0) return undefined;
    const peers = this.#others.map(({ name, member, state, report, problem }) => {
      return { name, address: hostPort(member), state, pods: Object.keys(report?.pods ?? {}).length, problem };
    });
    const leaders = this.#leaders.all.map((leader) => {
      const followed = [...this.#followers].filter((follower) => follower.leader === leader);
      const resources = [...new Set(followed.map(({ target }) => qualifiedName(target.resource)))].sort();
      return { name: leader.member.name, address: hostPort(leader.member), resources, problem: leader.problem };
    });
    return {
      pool: pool || undefined,
      peers,
      leaders,
      followers: this.#leader?.followers.size,
      savedBytes: this.#bytes.plain,
      receivedBytes: this.#bytes.received,
      sentBytes: this.#leader?.sentBytes ?? 0,
      refused: this.#port?.refused ?? 0,
      problem: this.#port?.problem,
      forbidden: [...forbidden],
    };
  }

  metrics(): Metric[] {
    return siteMetrics(this.report());
  }

  close(): void {
    this.#leaders.set([]);
    for (const part of [this.#port, this.#missed, ...this.#peers.values()]) part?.close();
  }

  /** A peer that was given by its address may turn out to be this hub. */
  get #others(): Peer[] {
    return [...this.#peers.values()].filter(({ name }) => name !== this.#options.nodeName);
  }

  /** Opens and closes what the roster calls for. */
  #arrange(): void {
    const { nodeName, nodeIp: host, multiplexerPort: port, serveFollowers, log, clock } = this.#options;
    const { send: server, nodeLink: link } = this.#parts.upstream;
    const { nodes, leaders } = this.roster;
    // A leader follows only those before it, so that leaders never follow each other in a circle.
    const rank = leaders.findIndex(({ name }) => name === nodeName);
    this.#leaders.set(rank < 0 ? leaders : leaders.slice(0, rank));
    const shared = (serveFollowers || rank >= 0) && this.#shared;
    this.#leader = shared ? (this.#leader ?? new Leader({ shared, server, link, clock })) : undefined;
    this.#setPeers(nodes.filter(({ name }) => name !== nodeName));

    if (this.#leader || this.#peers.size > 0) {
      const admits = (node: string): boolean => this.#isPeer(node) || this.#mayFollow(node);
      this.#port ??= new SitePort({ host, port, trust: this.#trust, log, admits, serve: this.#serve.bind(this) });
    } else {
      this.#port?.close();
      this.#port = undefined;
    }
    this.#peersChanged();
  }

  #setPeers(members: readonly Member[]): void {
    const { nodeName, log } = this.#options;
    const { send, nodeLink } = this.#parts.upstream;
    const wanted = new Map(members.map((member) => [spellMember(member), member]));
    for (const [key, peer] of this.#peers) if (!wanted.has(key) && this.#peers.delete(key)) peer.close();
    // An earlier run that had peers may have left names in the annotation.
    if (members.length + this.#known.size > 0) this.#missed ??= new MissedPeers(nodeName, send, nodeLink);
    for (const address of this.#known.keys()) {
      if (!members.some((member) => hostPort(member) === address)) this.#known.delete(address);
    }
    for (const [key, member] of wanted) {
      if (this.#peers.has(key)) continue;
      const peer = new Peer(member, { nodeName, trust: this.#trust, known: this.#known, log });
      peer.onChange(() => this.#peersChanged());
      this.#peers.set(key, peer);
    }
  }

  #peersChanged(): void {
    const named = (test: (peer: Peer) => boolean): string[] =>
      this.#others.filter(test).flatMap(({ name }) => name ?? []);
    // A node may be listed under two addresses, and is live if it is heard at either.
    const live = new Set(named(({ state }) => state === 'live'));
    const missed = named(({ isMissed }) => isMissed).filter((name) => !live.has(name));
    this.#parts.outage?.setPeers(live, new Set(missed));
    this.#missed?.set(missed);
    this.#port?.review();
    this.#publishPods();
  }

  /** A peer's word counts around an outage, its own or this node's. */
  #publishPods(): void {
    const { reported, outage } = this.#parts;
    const own = reported?.overriding || outage?.current !== undefined;
    const pods = this.#others.flatMap(({ name, report }) =>
      report && (own || report.overriding)
        ? Object.entries(report.pods).map(([key, pod]) => [`${name}/${key}`, pod] as const)
        : [],
    );
    if (pods.length + this.peerPods.size === 0) return;
    this.peerPods = new Map(pods);
    this.notify();
  }

  #isPeer(node: string): boolean {
    // This hub has to finish a handshake with itself to learn that an address is its own.
    return node === this.#options.nodeName || this.#others.some(({ name }) => name === node);
  }

  /** A leader that was only elected serves its own site. One that it follows itself would close a circle. */
  #mayFollow(node: string): boolean {
    if (!this.#leader || this.#leaders.all.some(({ member }) => member.name === node)) return false;
    return this.#options.serveFollowers || this.#peers.size === 0 || this.#isPeer(node);
  }

  async #serve(request: SiteRequest): Promise<void> {
    const { node, path } = request;
    if (path === PODS_PATH && this.#isPeer(node)) return servePods(request, this.#parts.reported);
    let refusal: string | undefined;
    if (path !== PODS_PATH && this.#mayFollow(node)) refusal = await this.#leader?.serve(request);
    else {
      refusal = path === PODS_PATH ? `${node} is not in this site's roster` : `this hub is no leader for ${node}`;
      decline(request, 403, refusal);
    }
    if (refusal) this.#port?.refuse(node, refusal);
  }

  /** When the server last answered, also across a reboot. The node's own clock may be decades off. */
  #serverTime(): number {
    const saved = this.#times.get('answered') ?? 0;
    const answered = this.#parts.upstream.answeredAt() || saved;
    if (Math.abs(answered - saved) > SAVE_TIME_MS) this.#times.set('answered', answered);
    return answered;
  }
}
