import type { X509Certificate } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../../base/clock.ts';
import type { Log } from '../../base/telemetry.ts';
import type { Cluster } from '../../kube/credentials.ts';
import { StatusError } from '../../kube/status.ts';
import { KeptCertificate } from '../pki/kept-certificate.ts';
import { type KeyPair, nodeNameIn, saver } from '../pki/key-pair.ts';
import { type Connect, discoverCa, requestNodeCertificate } from './bootstrap.ts';
import { readKubeconfig } from './kubeconfig.ts';
import { certificateFiles, type LoginOptions, savedCaFile } from './logins.ts';

const NEED_POLL_MS = 1000;

export interface OwnCertificateParts {
  readonly nodeName: string;
  readonly cluster: Cluster;
  readonly log: Log;
  readonly clock: Clock;
  /** False while other credentials work. */
  needed(): boolean;
  onDiscovery(ca: string): void;
}

/** A client certificate of the hub's own: got with the bootstrap token, and from then on renewed with itself. */
export function ownCertificate(
  options: LoginOptions,
  parts: OwnCertificateParts,
  connect: () => Connect,
): KeptCertificate {
  const { cluster, nodeName, log, clock } = parts;
  const { hubCertOrganizations: organizations = [], discoveryTokenCaCertHash: pins = [] } = options;
  const saveCa = saver(savedCaFile(options), log);
  // Where the CA is unknown, a saved certificate is another cluster's.
  const suits = (cert: X509Certificate): boolean => cluster.ca !== '' && nodeNameIn(cert) === nodeName;

  /** The file is read anew each time, so that an operator can put a fresh token there. */
  async function bootstrapToken(): Promise<string> {
    const { bootstrapFile, joinToken } = options;
    const token = joinToken ?? (bootstrapFile && (await readKubeconfig(bootstrapFile)).credential.token);
    if (!token) throw new Error(bootstrapFile ? `${bootstrapFile} holds no token` : 'it has no bootstrap token');
    return token;
  }

  async function obtain(signal: AbortSignal): Promise<KeyPair> {
    while (!parts.needed()) await sleep(NEED_POLL_MS, undefined, { signal });
    const request = { nodeName, organizations, signal, log };
    try {
      if (kept.current) return await requestNodeCertificate(connect(), cluster, kept.current, request);
    } catch (error) {
      if (!(error instanceof StatusError && error.status.code === 401)) throw error;
    }
    const token = await bootstrapToken();
    if (cluster.ca === '') parts.onDiscovery(await discoverCa(connect(), cluster, { token, pins }));
    if (cluster.ca) await saveCa(cluster.ca);
    return requestNodeCertificate(connect(), cluster, { token }, request).catch((error) => {
      const refused = error instanceof StatusError && error.status.code === 401;
      throw refused ? new Error('the server refuses the bootstrap token, which may have expired') : error;
    });
  }

  const kept = new KeptCertificate({
    ...certificateFiles(options),
    what: 'client certificate',
    log,
    clock,
    obtain,
    suits,
  });
  return kept;
}
