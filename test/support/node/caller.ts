import type { Rig } from './rig.ts';

/** One call of the Service, or one lookup of its name. */
export interface Attempt {
  kind: 'call' | 'lookup';
  /** When it began, in ms since the epoch. */
  at: number;
  /** `ok`, or what went wrong. Absent while it is under way. */
  outcome?: string;
}

/**
 * A pod that calls a Service and looks it up in DNS, five times a second. The Service must answer with its own name.
 * Attempts overlap, so one that hangs does not delay the next. None is repeated, and each has 15 s to finish.
 */
export function callerPod(rig: Rig, name: string, service: string, clusterIP: string) {
  const script = `
    call() { timeout 15 wget -qO- http://${clusterIP}; }
    lookup() { nslookup -type=a -retry=1 -timeout=15 ${service}.default.svc.cluster.local; }
    attempt() {
      at=$EPOCHREALTIME
      echo $1 $at
      answer=$($1 2>&1)
      case $answer in $2) echo $1 $at ok ;; *) echo $1 $at failed: $answer ;; esac
    }
    while usleep 200000; do
      attempt call ${service} &
      attempt lookup '*Address: ${clusterIP}*' &
    done`;
  return rig.pod({ name }, { script });
}

/** The attempts in such a pod's log, oldest first. */
export function parseAttempts(log: string[]) {
  const attempts = new Map<string, Attempt>();
  for (const line of log) {
    const [, kind, seconds, outcome] = line.match(/^(call|lookup) ([\d.]+)(?: (.*))?$/) ?? [];
    if (kind) attempts.set(kind + seconds, { kind: kind as Attempt['kind'], at: Number(seconds) * 1000, outcome });
  }
  return [...attempts.values()].sort((a, b) => a.at - b.at);
}
