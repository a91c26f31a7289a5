import 'reflect-metadata';
import { createPrivateKey, KeyObject, webcrypto } from 'node:crypto';
import { isIP } from 'node:net';
import * as x509 from '@peculiar/x509';

export interface KeyPair {
  /** PEM. */
  cert: string;
  key: string;
}

export interface CertificateOptions {
  groups?: string[];
  /** Names and addresses. With them it is a server's certificate, without them a client's. */
  hosts?: string[];
  notBefore?: Date;
  notAfter?: Date;
}

const algorithm = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const day = 86_400_000;

/** A self-signed CA. */
export function createAuthority(name: string) {
  return certify(name, {});
}

export function issue(ca: KeyPair, commonName: string, options: CertificateOptions = {}) {
  return certify(commonName, options, ca);
}

async function certify(commonName: string, options: CertificateOptions, ca?: KeyPair): Promise<KeyPair> {
  const { groups = [], hosts } = options;
  const keys = await webcrypto.subtle.generateKey(algorithm, true, ['sign', 'verify']);
  const subject = [...groups.map((group) => ({ O: [group] })), { CN: [commonName] }];
  const { serverAuth, clientAuth } = x509.ExtendedKeyUsage;
  const names = hosts?.map((value) => ({ type: isIP(value) ? ('ip' as const) : ('dns' as const), value }));
  const certificate = await x509.X509CertificateGenerator.create({
    subject,
    issuer: ca ? new x509.X509Certificate(ca.cert).subjectName : subject,
    notBefore: options.notBefore ?? new Date(Date.now() - day),
    notAfter: options.notAfter ?? new Date(Date.now() + 30 * day),
    publicKey: keys.publicKey,
    signingKey: ca ? await signingKey(ca.key) : keys.privateKey,
    signingAlgorithm: algorithm,
    extensions: [
      new x509.BasicConstraintsExtension(!ca, undefined, true),
      new x509.KeyUsagesExtension(
        x509.KeyUsageFlags.digitalSignature | (ca ? 0 : x509.KeyUsageFlags.keyCertSign),
        true,
      ),
      ...(ca ? [new x509.ExtendedKeyUsageExtension([names ? serverAuth : clientAuth])] : []),
      ...(names ? [new x509.SubjectAlternativeNameExtension(names)] : []),
    ],
  });
  const key = KeyObject.from(keys.privateKey).export({ type: 'sec1', format: 'pem' }).toString();
  return { cert: `${certificate.toString('pem')}\n`, key };
}

function signingKey(pem: string) {
  const der = createPrivateKey(pem).export({ type: 'pkcs8', format: 'der' });
  return webcrypto.subtle.importKey('pkcs8', der, algorithm, false, ['sign']);
}
