import { createPrivateKey, X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { writeAtomically } from '../../base/atomic-file.ts';
import type { Log } from '../../base/telemetry.ts';

const SAVE_RETRY_MS = 60_000;

/** PEM. `cert` is the chain, leaf first. */
export interface KeyPair {
  readonly cert: string;
  readonly key: string;
}

export function certificatesIn(pem: string): X509Certificate[] {
  const blocks = pem.match(/-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g) ?? [];
  return blocks.map((block) => new X509Certificate(block));
}

/** In milliseconds since 1970. */
export function validityOf(cert: string): { from: number; to: number } {
  const { validFrom, validTo } = new X509Certificate(cert);
  return { from: Date.parse(validFrom), to: Date.parse(validTo) };
}

/** The node named by a certificate, if it is a node's. */
export function nodeNameIn(cert: string | X509Certificate): string | undefined {
  const { subject } = typeof cert === 'string' ? new X509Certificate(cert) : cert;
  return /^CN=system:node:(.+)$/m.exec(subject ?? '')?.[1];
}

/** Throws unless the texts hold a certificate and its key. `where` names the certificate in the error. */
export function parseKeyPair(certPem: string, keyPem: string, where: string): KeyPair {
  const chain = certificatesIn(certPem);
  if (!chain[0]) throw new Error(`${where} holds no PEM certificate`);
  if (!keyPem.includes('PRIVATE KEY-----')) throw new Error(`there is no PEM private key for ${where}`);
  const key = createPrivateKey(keyPem);
  if (!chain[0].checkPrivateKey(key)) throw new Error(`the key is not that of ${where}`);
  return { cert: chain.join(''), key: key.export({ type: 'pkcs8', format: 'pem' }) as string };
}

export function readKeyPair(certFile: string, keyFile: string = certFile): KeyPair {
  return parseKeyPair(readFileSync(certFile, 'utf8'), readFileSync(keyFile, 'utf8'), certFile);
}

/** A pair that the hub saved itself, and can replace if it is lost. */
export function readSavedPair(file: string, log: Log): KeyPair | undefined {
  try {
    return readKeyPair(file);
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ENOENT') {
      log.warn({ file, error: (error as Error).message }, 'a saved certificate is unreadable and will be replaced');
    }
    return undefined;
  }
}

/** Replaces a file in one step. Where the disk refuses, it says so once and goes on trying, with the latest text. */
export function saver(file: string, log: Log): (text: string) => Promise<void> {
  let retry: NodeJS.Timeout | undefined;
  return async function save(text: string): Promise<void> {
    clearTimeout(retry);
    try {
      await writeAtomically(file, text, { directoryMode: 0o700 });
      if (retry) log.info({ file }, 'saved the certificate');
      retry = undefined;
    } catch (error) {
      const fields = { file, error: (error as Error).message };
      if (!retry) log.error(fields, 'cannot save the certificate; it works, but a restart now would lose it');
      retry = setTimeout(save, SAVE_RETRY_MS, text).unref();
    }
  };
}
