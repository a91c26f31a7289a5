import { Notifier } from '../base/notifier.ts';
import type { Log } from '../base/telemetry.ts';
import { type ApiRequest, header } from '../kube/handler.ts';
import { StatusError } from '../kube/status.ts';
import { type Member, spellMember } from './members.ts';
import { dial, type SiteAnswer, type SiteSession } from './session.ts';
import type { NodeTrust } from './trust.ts';

const DIAL_MS = 3000;
/** A leader that has just started has to read from the server first. Its silence is noticed sooner than this. */
const ANSWER_MS = { list: 30_000, watch: 10_000 };

/** A follower's connection to one of its leaders. */
export class LeaderClient {
  readonly member: Member;
  /** Why it was last given up, until it next serves. */
  problem: string | undefined;
  readonly #trust: NodeTrust;
  readonly #log: Log;
  #session: Promise<SiteSession> | undefined;

  constructor(member: Member, trust: NodeTrust, log: Log) {
    this.member = member;
    this.#trust = trust;
    this.#log = log;
  }

  /** Throws unless the leader serves the request: a `StatusError` where it declines. */
  async ask({ url, verb, headers }: ApiRequest, signal: AbortSignal): Promise<SiteAnswer> {
    const late = new AbortController();
    const timer = setTimeout(() => late.abort(), ANSWER_MS[verb === 'list' ? 'list' : 'watch']);
    try {
      const session = await this.#connect();
      const answer = await session.get(url, { accept: headers.accept }, AbortSignal.any([signal, late.signal]));
      if (answer.status === 200) return answer;
      answer.body.close();
      const why = decodeURI(header(answer.headers, 'outpost-reason')).slice(0, 200);
      throw new StatusError(answer.status, '', `${answer.status}: ${why}`);
    } finally {
      clearTimeout(timer);
    }
  }

  served(): void {
    this.problem = undefined;
  }

  failed({ message }: Error): void {
    const fields = { leader: spellMember(this.member), why: message };
    if (!this.problem) this.#log.warn(fields, 'a leader does not serve; using the next, or the server');
    this.problem = message;
  }

  close(): void {
    this.#session?.then((session) => session.close()).catch(() => {});
  }

  async #connect(): Promise<SiteSession> {
    const last = this.#session;
    const open = await last?.catch(() => undefined);
    if (open?.isOpen) return open;
    if (this.#session === last) this.#session = dial(this.member, this.#trust, AbortSignal.timeout(DIAL_MS));
    return this.#session as Promise<SiteSession>;
  }
}

/** The leaders that this hub follows, in the order of preference. It notifies when they change. */
export class Leaders extends Notifier {
  all: readonly LeaderClient[] = [];
  readonly #trust: NodeTrust;
  readonly #log: Log;

  constructor(trust: NodeTrust, log: Log) {
    super();
    this.#trust = trust;
    this.#log = log;
  }

  set(members: readonly Member[]): void {
    const before = this.all;
    this.all = members.map(
      (member) =>
        before.find((it) => spellMember(it.member) === spellMember(member)) ??
        new LeaderClient(member, this.#trust, this.#log),
    );
    for (const leader of before) if (!this.all.includes(leader)) leader.close();
    if (this.all.length !== before.length || this.all.some((it, i) => it !== before[i])) this.notify();
  }
}
