import type { Log } from '../../base/telemetry.ts';
import type { Cluster } from '../../kube/credentials.ts';
import type { KeptCertificate } from '../pki/kept-certificate.ts';
import { nodeNameIn, parseKeyPair } from '../pki/key-pair.ts';
import { type Connect, requestNodeCertificate } from './bootstrap.ts';

interface RecoveryParts {
  readonly nodeName: string;
  readonly organizations: readonly string[];
  readonly cluster: Cluster;
  readonly log: Log;
}

/**
 * Gets a certificate with a bootstrap token that a caller has handed in. It runs beside the hub's own renewal and keeps
 * no token, so one that leads nowhere holds nothing up. The server, the CA and the node's name are never the caller's.
 */
export class Recovery {
  readonly #kept: KeptCertificate;
  readonly #parts: RecoveryParts;
  #attempt: AbortController | undefined;

  constructor(kept: KeptCertificate, parts: RecoveryParts) {
    this.#kept = kept;
    this.#parts = parts;
  }

  /** Takes the place of an earlier attempt, whose CSR may never be approved. */
  start(connect: Connect, token: string): void {
    this.close();
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    this.#obtain(connect, token, signal).catch(({ message }: Error) => {
      if (!signal.aborted) this.#parts.log.warn({ error: message }, 'the token from /v1/token got no certificate');
    });
  }

  close(): void {
    this.#attempt?.abort();
  }

  async #obtain(connect: Connect, token: string, signal: AbortSignal): Promise<void> {
    const { cluster, nodeName, organizations, log } = this.#parts;
    const request = { nodeName, organizations, signal, log };
    const { cert, key } = await requestNodeCertificate(connect, cluster, { token }, request);
    const pair = parseKeyPair(cert, key, 'the issued certificate');
    if (nodeNameIn(pair.cert) !== nodeName) throw new Error(`the issued certificate is not for the node ${nodeName}`);
    await this.#kept.adopt(pair);
  }
}
