import { createPrivateKey } from 'node:crypto';
import { certificatesIn, type KeyPair } from '../pki/key-pair.ts';

export function parseKeyPair(certPem: string, keyPem: string, where: string): KeyPair {
  const chain = certificatesIn(certPem);
  if (!chain[0]) throw new Error(`${where} holds no PEM certificate`);
  const key = createPrivateKey(keyPem);
  if (!chain[0].checkPrivateKey(key)) throw new Error(`the key is not that of ${where}`);
  return { cert: chain.join(''), key: key.export({ type: 'pkcs8', format: 'pem' }) as string };
}
