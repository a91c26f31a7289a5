import { existsSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { writeAtomically } from '../base/atomic-file.ts';
import { type Clock, timestamp } from '../base/clock.ts';
import { ROLLING_BACK, readIfPresent } from './changes.ts';
import type { JobResult } from './node-job.ts';

export interface InstallerOptions {
  /** It lasts as long as the pod, reboots included. */
  readonly stateDir: string;
  readonly clock: Clock;
  job(): Promise<JobResult>;
  print(line: string): void;
}

/** What this pod's attempts have come to. */
interface Outcome extends JobResult {
  readonly attempts: number;
  readonly at: number;
}

const FIRST_PAUSE_MS = 15_000;
const LONGEST_PAUSE_MS = 3_600_000;

/**
 * The init container of the chart's DaemonSet. The pod is Ready once this has succeeded, so a failure stops the rollout
 * at this node. kubelet runs it again after a failure and after each reboot; once the job is done, that changes nothing.
 */
export async function runInstaller({ stateDir, clock, job, print }: InstallerOptions): Promise<void> {
  const file = join(stateDir, 'outcome.json');
  let outcome: Outcome | undefined = JSON.parse(readIfPresent(file) ?? 'null') ?? undefined;
  if (outcome?.succeeded) return print('This pod has done its job already.');
  // A node without a battery may boot with its clock in the past.
  if (!outcome || clock.date() >= nextAttempt(outcome) || clock.date() < outcome.at) {
    const result = await job().catch((error: Error) => ({ succeeded: false, output: error.message }));
    outcome = { ...result, attempts: (outcome?.attempts ?? 0) + 1, at: clock.date() };
    await writeAtomically(file, JSON.stringify(outcome));
  }
  // Each time, since the pod's status shows the end of the last run's log.
  print(outcome.output.trimEnd());
  if (outcome.succeeded) return;
  const next = timestamp(nextAttempt(outcome));
  throw new Error(`attempt ${outcome.attempts} failed. The next is after ${next}, or when this pod is replaced`);
}

/** An attempt that is rolled back restarts the hub twice, and is unlikely to end otherwise the next time. */
function nextAttempt({ at, attempts, output }: Outcome): number {
  const pause = output.includes(ROLLING_BACK) ? LONGEST_PAUSE_MS : FIRST_PAUSE_MS * 2 ** (attempts - 1);
  return at + Math.min(pause, LONGEST_PAUSE_MS);
}

/** Whether process 1 has other mounts than this one, as the node's has for a privileged pod with `hostPID`. */
export function seesNodeFromPod(): boolean {
  return existsSync('/proc/1/root/') && readlinkSync('/proc/1/ns/mnt') !== readlinkSync('/proc/self/ns/mnt');
}
