import type { Clock } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import { VERSION } from '../base/version.ts';
import { runningKubelet } from '../install/kubelet.ts';
import { VERDICT_ANNOTATION } from '../install/layout.ts';
import type { Handler, Link } from '../kube/handler.ts';
import { annotateNode } from '../kube/own-request.ts';
import { type Evidence, isBlocked, judgeReboot, needingRemoteDns, type Surroundings, type Verdict } from './reboot.ts';

/** kubelet has listed what it needs by then. */
const FIRST_MS = 15_000;
const EVERY_MS = 60_000;

export interface AnnotationOptions {
  readonly nodeName: string;
  readonly send: Handler;
  readonly link: Link;
  readonly log: Log;
  readonly clock: Clock;
  evidence(): Promise<Evidence>;
  surroundings(): Surroundings;
}

/** Keeps the annotation right for as long as the process runs. */
export function publishVerdict(options: AnnotationOptions): void {
  const annotate = annotator(options);
  let failing = false;
  const run = async (): Promise<void> => {
    try {
      if (options.link.online) await annotate();
      failing = false;
    } catch (error) {
      if (!failing) options.log.warn({ error }, 'cannot publish the verdict on an offline reboot');
      failing = true;
    }
    setTimeout(run, EVERY_MS).unref();
  };
  setTimeout(run, FIRST_MS).unref();
}

/** Each call writes the annotation if it differs from what the Node has, which kubelet's watch tells at no cost. */
export function annotator({
  nodeName,
  send,
  log,
  clock,
  evidence,
  surroundings,
}: AnnotationOptions): () => Promise<void> {
  let written: string | undefined;
  return async (): Promise<void> => {
    const seen = await evidence();
    const { node } = seen.readiness;
    const summary = summarise(await judgeReboot(seen, runningKubelet(), surroundings()));
    const present = node ? node.metadata?.annotations?.[VERDICT_ANNOTATION] : written;
    // All that comes before the time.
    if (present?.startsWith(JSON.stringify({ ...summary, since: '' }).slice(0, -2))) return;
    const value = JSON.stringify({ ...summary, since: new Date(clock.date()).toISOString().replace(/\.\d+/, '') });
    await annotateNode(send, nodeName, { [VERDICT_ANNOTATION]: value });
    written = value;
    log.info({ verdict: value }, 'published the verdict on an offline reboot');
  };
}

/** It names no pod and counts none, so pods that come and go do not change it. */
function summarise(verdict: Verdict): object {
  const { pods, obstacles, clients } = verdict;
  const blocking = [...obstacles, ...clients.filter(({ role }) => role)];
  const reasons: string[] = [...new Set(blocking.map(({ reason }) => reason))].sort();
  if (clients.some(({ role }) => !role)) reasons.push('applications');
  if (needingRemoteDns(pods).length > 0) reasons.push('no-dns');
  return { version: VERSION, offlineReboot: isBlocked(verdict) ? 'blocked' : 'ready', reasons };
}
