import { isDeepStrictEqual } from 'node:util';
import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { type Clock, timestamp } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import { VERSION } from '../base/version.ts';
import { type HubReport, parseHubReport } from '../fleet/hub-report.ts';
import { runningKubelet } from '../install/kubelet.ts';
import { autonomyOf } from '../kube/autonomy.ts';
import { autonomyConditionOf, setAutonomyCondition, VERDICT_ANNOTATION } from '../kube/fleet.ts';
import type { Handler, Link } from '../kube/handler.ts';
import { annotateNode, callJson } from '../kube/own-request.ts';
import { compareVersions } from '../kube/query.ts';
import { type Evidence, isBlocked, judgeReboot, needingRemoteDns, type Surroundings, type Verdict } from './reboot.ts';

/** kubelet has listed what it needs by then. */
const FIRST_MS = 15_000;
const EVERY_MS = 60_000;
/** How long the server's own answer stands in for a Node that the cache lacks, or has only in an older version. */
const ANSWER_LASTS_MS = 600_000;
/** Yurthub's number: so many checks in a row may find the cache failing before the condition says so. */
const TOLERATED_CHECKS = 3;

/** The statuses and reasons are Yurthub's, which its users' alerts match. */
const CONDITIONS = {
  off: {
    status: 'False',
    reason: 'autonomy disabled',
    message: 'The Node does not ask to keep its pods in an outage.',
  },
  on: { status: 'True', reason: 'autonomy enabled successfully', message: 'The hub is saving its cache.' },
  failing: { status: 'Unknown', reason: 'cache failed', message: 'The hub cannot save its cache. See outpost status.' },
};

export type Health = Pick<HubReport, 'certificateExpires' | 'disk' | 'lastOutage'>;
type Summary = Pick<HubReport, 'offlineReboot' | 'reasons'>;

export interface AnnotationOptions {
  readonly nodeName: string;
  readonly send: Handler;
  readonly link: Link;
  readonly log: Log;
  readonly clock: Clock;
  evidence(): Promise<Evidence>;
  surroundings(): Surroundings;
  health(): Health;
}

/** Keeps the annotation and the condition right for as long as the process runs. */
export function publishVerdict(options: AnnotationOptions): void {
  const annotator = new Annotator(options);
  let failing = false;
  const run = async (): Promise<void> => {
    try {
      if (options.link.online) await annotator.check();
      failing = false;
    } catch (error) {
      if (!failing) options.log.warn({ error }, 'cannot publish the verdict on an offline reboot');
      failing = true;
    }
    setTimeout(run, EVERY_MS).unref();
  };
  setTimeout(run, FIRST_MS).unref();
}

/** Writes what differs from what the Node has, which kubelet's watch tells at no cost. */
export class Annotator {
  readonly #options: AnnotationOptions;
  #answer: { node: Node; at: number } | undefined;
  #failedChecks = 0;

  constructor(options: AnnotationOptions) {
    this.#options = options;
  }

  async check(): Promise<void> {
    const { evidence, surroundings, health } = this.#options;
    const seen = await evidence();
    const summary = summarise(await judgeReboot(seen, runningKubelet(), surroundings()));
    const node = await this.#latest(seen.readiness.node);
    const state = health();
    this.#failedChecks = state.disk === 'failing' ? this.#failedChecks + 1 : 0;
    await this.#annotate(node, summary, state);
    await this.#setCondition(node);
  }

  async #annotate(node: Node, summary: Summary, health: Health): Promise<void> {
    const { send, nodeName, log, clock } = this.#options;
    const present = node.metadata?.annotations?.[VERDICT_ANNOTATION] ?? '';
    const { offlineReboot, reasons, since } = parseHubReport(present) ?? {};
    const report: HubReport = {
      version: VERSION,
      ...summary,
      since: (isDeepStrictEqual({ offlineReboot, reasons }, summary) && since) || timestamp(clock.date()),
      ...health,
    };
    const value = JSON.stringify(report);
    if (value === present) return;
    await this.#remember(annotateNode(send, nodeName, { [VERDICT_ANNOTATION]: value }));
    log.info({ verdict: value }, 'published the verdict on an offline reboot');
  }

  async #setCondition(node: Node): Promise<void> {
    const { send, nodeName, log, clock } = this.#options;
    const autonomous = autonomyOf(node.metadata ?? {}).state === 'on';
    if (autonomous && this.#failedChecks > 0 && this.#failedChecks <= TOLERATED_CHECKS) return;
    const wanted = CONDITIONS[!autonomous ? 'off' : this.#failedChecks > 0 ? 'failing' : 'on'];
    if (autonomyConditionOf(node)?.status === wanted.status) return;
    const now = timestamp(clock.date());
    const condition = { ...wanted, lastHeartbeatTime: now, lastTransitionTime: now };
    await this.#remember(setAutonomyCondition(send, nodeName, condition));
    log.info({ status: wanted.status, reason: wanted.reason }, "set the Node's Autonomy condition");
  }

  async #latest(cached: Node | undefined): Promise<Node> {
    const { send, nodeName, clock } = this.#options;
    const answer = this.#answer;
    const versionOf = ({ metadata }: Node): string => metadata?.resourceVersion ?? '';
    if (cached && (!answer || compareVersions(versionOf(cached), versionOf(answer.node)) >= 0)) return cached;
    if (answer && clock.now() - answer.at < ANSWER_LASTS_MS) return answer.node;
    const signal = AbortSignal.timeout(EVERY_MS);
    return this.#remember(callJson(send, 'GET', `/api/v1/nodes/${encodeURIComponent(nodeName)}`, { signal }));
  }

  async #remember(answer: Promise<Node>): Promise<Node> {
    this.#answer = { node: await answer, at: this.#options.clock.now() };
    return this.#answer.node;
  }
}

/** It names no pod and counts none, so pods that come and go do not change it. */
function summarise(verdict: Verdict): Summary {
  const { pods, obstacles, clients } = verdict;
  const blocking = [...obstacles, ...clients.filter(({ role }) => role)];
  const reasons: string[] = [...new Set(blocking.map(({ reason }) => reason))].sort();
  if (clients.some(({ role }) => !role)) reasons.push('applications');
  if (needingRemoteDns(pods).length > 0) reasons.push('no-dns');
  return { offlineReboot: isBlocked(verdict) ? 'blocked' : 'ready', reasons };
}
