import type { X509Certificate } from 'node:crypto';
import { createSecureContext, type SecureContext, type TLSSocket } from 'node:tls';
import { certificatesIn, type KeyPair, nodeNameIn } from '../host/pki/key-pair.ts';
import type { Cluster } from '../kube/credentials.ts';

const CLIENT_AUTH = '1.3.6.1.5.5.7.3.2';
const MAX_CHAIN = 4;

export interface TrustOptions {
  readonly cluster: Cluster;
  /** This node's client certificate, expired or not. */
  certificate(): KeyPair | undefined;
  /** By the API server's clock, which stands still during an outage. */
  serverTime(): number;
}

/** A node, as its certificate proves it. */
export interface NodeIdentity {
  readonly name: string;
  readonly expires: number;
}

/**
 * Hubs know each other by their nodes' client certificates. TLS libraries refuse such a certificate from a server, so
 * each side switches their check off and makes this one before it sends or reads a byte.
 */
export class NodeTrust {
  readonly #options: TrustOptions;
  #own: { readonly cert: string; readonly context: SecureContext } | undefined;
  #authorities: { readonly pem: string; readonly all: X509Certificate[] } | undefined;

  constructor(options: TrustOptions) {
    this.#options = options;
  }

  /** Follows the certificate as kubelet rotates it. Throws where the node has none. */
  get context(): SecureContext {
    const pair = this.#options.certificate();
    if (!pair) throw new Error('this node logs in without a client certificate, which hubs need to know each other');
    if (this.#own?.cert !== pair.cert) {
      const { cert, key } = pair;
      this.#own = { cert, context: createSecureContext({ cert, key, ca: [], minVersion: 'TLSv1.3' }) };
    }
    return this.#own.context;
  }

  /** Throws, saying why, unless the other side is a node of this cluster. */
  identify(socket: TLSSocket): NodeIdentity {
    const leaf = socket.getPeerX509Certificate();
    if (!leaf) throw new Error('it shows no certificate');
    const expires = this.#chainExpiry(leaf);
    const name = nodeNameIn(leaf);
    const forClients = leaf.keyUsage?.includes(CLIENT_AUTH) ?? true;
    if (!name || !forClients || !leaf.subject.split('\n').includes('O=system:nodes')) {
      throw new Error("its certificate is not a node's client certificate");
    }
    if (this.hasExpired({ name, expires })) throw new Error(`the certificate of ${name} has expired`);
    return { name, expires };
  }

  hasExpired({ expires }: NodeIdentity): boolean {
    return this.#options.serverTime() > expires;
  }

  /** When the first certificate expires on the way to one of the cluster's CAs. */
  #chainExpiry(leaf: X509Certificate): number {
    const pem = this.#options.cluster.ca ?? '';
    if (this.#authorities?.pem !== pem) this.#authorities = { pem, all: certificatesIn(pem) };
    let expires = Number.POSITIVE_INFINITY;
    let link: X509Certificate | undefined = leaf;
    for (let depth = 0; link && depth < MAX_CHAIN; depth++) {
      const signed: X509Certificate = link;
      const isIssuer = (it: X509Certificate): boolean => it.ca && signed.checkIssued(it) && signed.verify(it.publicKey);
      expires = Math.min(expires, Date.parse(signed.validTo));
      if (this.#authorities.all.some(isIssuer)) return expires;
      link = signed.issuerCertificate && isIssuer(signed.issuerCertificate) ? signed.issuerCertificate : undefined;
    }
    throw new Error("its certificate is not signed by this cluster's CA");
  }
}
