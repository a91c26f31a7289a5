import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { SILENT } from '../../base/telemetry.ts';
import { Filtering } from '../../filtering/filtering.ts';
import { readLocalCa } from '../../host/pki/local-ca.ts';
import { type HubOptions, hubFacts } from '../../hub.ts';
import type { HubState, Installation } from '../../install/installation.ts';
import { runningKubelet } from '../../install/kubelet.ts';
import { KubeletView } from '../../install/pods.ts';
import { hasStartedWith } from '../../install/started.ts';
import type { Handler } from '../../kube/handler.ts';
import { keyKind, sealKey, unsealKey, wipeRetiredKey } from '../../store/key.ts';
import { storeOptions } from '../../store/protocol.ts';
import { TPM_DEVICE } from '../../store/tpm.ts';
import { createUpstream } from '../../upstream/upstream.ts';
import { addressesOf, checkSettings } from '../settings/check.ts';
import type { Settings } from '../settings/index.ts';
import { fetchStatus } from '../status.ts';

export interface NodeClient {
  readonly options: HubOptions;
  /** To the API server as the node, past the hub. */
  readonly send: Handler;
}

export interface OpenInstallation extends Installation {
  /** Throws a `SettingError` where the hub would not start. */
  connect(): Promise<NodeClient>;
}

/** Lends `use` the hub's own way to the cluster, with nothing started that would write. */
export async function withInstallation<T>(
  settings: Settings,
  use: (installation: OpenInstallation) => Promise<T>,
): Promise<T> {
  const opened: { close(): void }[] = [];
  let connection: Promise<NodeClient> | undefined;
  const open = async (): Promise<NodeClient> => {
    // sudo drops the proxy settings that kubelet, and so the hub, runs with.
    Object.assign(process.env, runningKubelet()?.environment);
    const options = await checkSettings(settings, SILENT);
    const upstream = createUpstream(options, options);
    opened.push(upstream, options.credentials);
    await options.credentials.ready();
    return { options, send: upstream.send };
  };
  const connect = (): Promise<NodeClient> => (connection ??= open());

  const store = storeOptions(settings);
  const installation: OpenInstallation = {
    rootDir: settings.rootDir,
    cacheDir: store.directory,
    interfaceName: settings.enableDummyIf ? settings.dummyIfName : undefined,
    endpoints: {
      kubelet: { host: '127.0.0.1', port: settings.proxyPort },
      pods: { host: addressesOf(settings).address, port: settings.proxySecurePort },
      admin: { host: settings.bindAddress, port: settings.servePort },
    },
    connect,
    isUpToDate: async () => hasStartedWith((await connect()).options),
    usesCredentialPlugin: async () => (await connect()).options.credentials.report().kind === 'exec',
    clusterCa: async () => (await connect()).options.cluster.ca,
    key: {
      canSeal: () => keyKind(store) === 'plain' && existsSync(TPM_DEVICE),
      seal: () => sealKey(store),
      unseal: () => unsealKey(store),
      wipeRetired: () => wipeRetiredKey(store),
    },
    async state(): Promise<HubState | undefined> {
      const status = await fetchStatus(settings).catch(() => undefined);
      if (!status) return undefined;
      const { link, traffic, cache, filtering } = status;
      return {
        online: link.online,
        leaseRenewals: traffic.leaseRenewals,
        cacheProblem: cache?.problem,
        waitingFilters: filtering.waiting?.map(({ message }) => message) ?? [],
      };
    },
    async direct(): Promise<KubeletView> {
      const { options, send } = await connect();
      return new KubeletView(send, options.nodeName);
    },
    async filtered(): Promise<KubeletView> {
      const { options, send } = await connect();
      const { selection, nodepoolName, log, clock } = options;
      const hub = hubFacts(options, readLocalCa(join(settings.rootDir, 'pki')));
      const filtering = new Filtering({ selection, hub, nodepoolName, log, clock });
      opened.unshift(filtering);
      return new KubeletView(filtering.stage(send), options.nodeName);
    },
  };
  try {
    return await use(installation);
  } finally {
    for (const part of opened) part.close();
  }
}
