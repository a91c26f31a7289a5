// The pod of the chart's installer never calls the API, and a reboot does not need it. So nothing restarts it, waits
// for it or judges it.
import type { Pod } from 'kubernetes-types/core/v1.d.ts';
import type { RunningContainer } from './runtime.ts';

export function isInstallerPod({ metadata }: Pod): boolean {
  return metadata?.labels?.['app.kubernetes.io/name'] === 'outpost-installer';
}

/** The runtime does not have a pod's labels on its containers. */
export function isInstallerContainer({ env }: RunningContainer): boolean {
  return env.OUTPOST_INSTALLER === 'true';
}
