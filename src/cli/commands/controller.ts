import { once } from 'node:events';
import type { Command } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { keepHeapSmall } from '../../base/runtime-tuning.ts';
import { startController } from '../../controller/controller.ts';
import { openCredentials } from '../../host/credentials/credentials.ts';
import { serveAdmin } from '../../server/admin.ts';
import { LINK_DEFAULTS } from '../../upstream/link-options.ts';
import { createUpstream } from '../../upstream/upstream.ts';
import { createLog } from '../log.ts';
import { addSettings } from '../settings/flags.ts';
import { address, integer, listOf, path, port, text, toggle, type Values } from '../settings/kinds.ts';
import { HUB_IPV4, serverSettings } from '../settings/server.ts';

const controllerSettings = {
  kubeconfig: path("The API server and the credentials. Without it, the pod's own service account."),
  bindAddress: serverSettings.bindAddress,
  servePort: port('Admin port: /v1/healthz, /v1/readyz and /metrics.', 10271),
  namespace: text("Namespace of the ConfigMaps that list each site's nodes and leaders.", 'kube-system'),
  approveServingCerts: toggle(
    'Approve the CSRs of hubs with --serving-cert=cluster. Each such certificate is valid for kubernetes.default in the whole cluster.',
    false,
  ),
  daemonsetStrategies: toggle('Update DaemonSets that ask for the strategy OTA or AdvancedRollingUpdate.', false),
  hubAddresses: listOf(address, 'The addresses that a hub may have in its certificate.', HUB_IPV4),
  v: integer(0)('Verbosity. From 4 up, the log has debug lines.', 0),
};

export function define(command: Command): void {
  const settings = addSettings(command, controllerSettings);
  command.action(async () => run(await settings()));
}

async function run(settings: Values<typeof controllerSettings>): Promise<void> {
  keepHeapSmall();
  const log = createLog(settings.v);
  const clock = SYSTEM_CLOCK;
  const credentials = await openCredentials({ kubeconfig: settings.kubeconfig, inCluster: true }, log, clock);
  // With no cache to turn to, there is no hurry to give up on a busy server.
  const upstream = createUpstream(
    { cluster: credentials.cluster, credentials, log, clock },
    { ...LINK_DEFAULTS, heartbeatTimeoutSeconds: 15 },
  );
  const stopping = new AbortController();
  try {
    await credentials.ready();
    const controller = await startController({ handle: upstream.send, log, clock, signal: stopping.signal }, settings);
    const admin = await serveAdmin(
      { host: settings.bindAddress, port: settings.servePort },
      {
        notReady: () => (controller.report().ready ? undefined : 'listing the cluster'),
        metrics: () => [...controller.metrics(), ...upstream.metrics()],
      },
    );
    log.info({ approveServingCerts: settings.approveServingCerts }, 'the controller has started');
    await Promise.race([once(process, 'SIGTERM'), once(process, 'SIGINT')]);
    admin.close().closeAllConnections();
  } finally {
    stopping.abort();
    upstream.close();
    credentials.close();
  }
}
