import type { Handler, Link } from '../../kube/handler.ts';
import { callJson } from '../../kube/own-request.ts';
import type { Survey } from '../../kube/survey.ts';
import type { Log } from '../../telemetry.ts';
import { VERSION } from '../../version.ts';
import { runningKubelet } from '../install/kubelet.ts';
import { judgeReboot, needingRemoteDns, type Verdict } from './reboot.ts';

export const VERDICT_ANNOTATION = 'outpost/verdict';
/** kubelet has listed what it needs by then. */
const FIRST_MS = 15_000;
const EVERY_MS = 60_000;

export interface AnnotationOptions {
  readonly nodeName: string;
  readonly send: Handler;
  readonly link: Link;
  readonly log: Log;
  survey(): Promise<Survey>;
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
export function annotator({ nodeName, send, log, survey }: AnnotationOptions): () => Promise<void> {
  let written: string | undefined;
  return async (): Promise<void> => {
    const cached = await survey();
    const value = JSON.stringify(summarise(await judgeReboot(cached, runningKubelet())));
    if (value === (cached.node ? cached.node.metadata?.annotations?.[VERDICT_ANNOTATION] : written)) return;
    await callJson(send, 'PATCH', `/api/v1/nodes/${encodeURIComponent(nodeName)}`, {
      signal: AbortSignal.timeout(EVERY_MS),
      headers: { 'content-type': 'application/merge-patch+json' },
      json: { metadata: { annotations: { [VERDICT_ANNOTATION]: value } } },
    });
    written = value;
    log.info({ verdict: value }, 'published the verdict on an offline reboot');
  };
}

/** It names no pod and counts none, so pods that come and go do not change it. */
function summarise({ pods, obstacles }: Verdict): object {
  const reasons: string[] = [...new Set(obstacles.map(({ reason }) => reason))].sort();
  if (needingRemoteDns(pods).length > 0) reasons.push('no-dns');
  return { version: VERSION, offlineReboot: obstacles.length > 0 ? 'blocked' : 'ready', reasons };
}
