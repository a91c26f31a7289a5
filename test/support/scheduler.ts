import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { binary } from './binaries.ts';
import type { ClientOptions } from './client.ts';
import { writeKubeconfig } from './cluster.ts';
import { Daemon } from './daemon.ts';
import { tempDir, unique } from './scratch.ts';

/**
 * The real kube-scheduler, as an application that elects a leader with client-go. It needs only its Lease, and
 * schedules no pod. `timing` changes client-go's `leaseDuration`, `renewDeadline` and `retryPeriod`.
 */
export async function startScheduler(login: ClientOptions, namespace: string, lease: string, timing: object = {}) {
  const config = {
    apiVersion: 'kubescheduler.config.k8s.io/v1',
    kind: 'KubeSchedulerConfiguration',
    clientConnection: { kubeconfig: writeKubeconfig(login) },
    leaderElection: { leaderElect: true, resourceNamespace: namespace, resourceName: lease, ...timing },
    delayCacheUntilActive: true,
    profiles: [{ schedulerName: unique('idle') }],
  };
  const file = join(tempDir('scheduler'), 'config.json');
  writeFileSync(file, JSON.stringify(config));
  const daemon = new Daemon([await binary('kube-scheduler'), `--config=${file}`, '--secure-port=0', '--v=2']).start();
  return Object.assign(daemon, {
    hasLed: () => /successfully acquired lease/i.test(daemon.logs()),
    /** Its renewals that met a 409. */
    conflicts: () => daemon.logs().match(/optimistically.*has been modified/g)?.length ?? 0,
  });
}
