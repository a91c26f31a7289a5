import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import type { HostPort } from '../base/net.ts';
import type { KubeletView } from './pods.ts';
import { output } from './systemd.ts';

export interface HubState {
  readonly online: boolean;
  /** kubelet's, that the API server has accepted since the hub started. */
  readonly leaseRenewals: number;
  /** Why its cache is not being saved. */
  readonly cacheProblem: string | undefined;
  /** A sentence for each filter that cannot apply until the link is back. */
  readonly waitingFilters: readonly string[];
}

/** The hub of this node as its settings describe it, and the rest of the product as far as the installer needs it. */
export interface Installation {
  readonly rootDir: string;
  readonly cacheDir: string;
  /** Where kubelet, pods and the operator reach it. */
  readonly endpoints: { readonly kubelet: HostPort; readonly pods: HostPort; readonly admin: HostPort };
  /** Undefined unless the hub is ready. */
  state(): Promise<HubState | undefined>;
  /** The API server, as the node. */
  direct(): Promise<KubeletView>;
  /** The same through the filters that the settings enable. */
  filtered(): Promise<KubeletView>;
  /** Whether the running hub started with the program, settings and files as they are now. */
  isUpToDate(): Promise<boolean>;
  usesCredentialPlugin(): Promise<boolean>;
  clusterCa(): Promise<string | undefined>;
  /** The cache's. It can be sealed while it is plain and the node has a TPM. */
  readonly key: { canSeal(): boolean; seal(): void; unseal(): void; wipeRetired(): void };
  /** Absent where the hub makes none. */
  readonly interfaceName: string | undefined;
}

/** Whether something listens there. An address that the machine lacks is free. */
export async function isTaken(endpoint: HostPort): Promise<boolean> {
  const server = createServer().listen(endpoint);
  try {
    await once(server, 'listening');
    await once(server.close(), 'close');
    return false;
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === 'EADDRINUSE';
  }
}

/** The store's files and no others: under a root directory such as /var or /data, `cache` is not the hub's alone. */
export function cacheFiles({ cacheDir }: Pick<Installation, 'cacheDir'>): string[] {
  const names = existsSync(cacheDir) ? readdirSync(cacheDir) : [];
  return names
    .filter((name) => /^(cache\.db.*|key(\.(tpm|old))?|membership)$/.test(name))
    .map((name) => join(cacheDir, name));
}

export async function removeInterface({ interfaceName: name }: Installation): Promise<void> {
  if (name && existsSync(`/sys/class/net/${name}`)) await output('ip', 'link', 'delete', 'dev', name);
}

/** Whether the file has a URL of the endpoint. Some put brackets around an address whatever its family. */
export function namesEndpoint(file: string, { host, port }: HostPort): boolean {
  if (!statSync(file, { throwIfNoEntry: false })?.isFile()) return false;
  const [, ...rests] = readFileSync(file, 'utf8').replace(/[[\]]/g, '').split(`//${host}:${port}`);
  return rests.some((rest) => !/^\d/.test(rest));
}
