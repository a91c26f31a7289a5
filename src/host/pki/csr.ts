import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { CertificateSigningRequest } from 'kubernetes-types/certificates/v1.d.ts';
import { backOff } from '../../base/back-off.ts';
import type { Log } from '../../base/telemetry.ts';
import type { Handler } from '../../kube/handler.ts';
import { callJson } from '../../kube/own-request.ts';
import { StatusError } from '../../kube/status.ts';
import type { KeyPair } from './key-pair.ts';
import { make, type Subject } from './make.ts';

const CSRS = '/apis/certificates.k8s.io/v1/certificatesigningrequests';
const POLLS = { firstMs: 200, longestMs: 30_000, factor: 1.5 };

/** Our keys encipher nothing, but OpenYurt's approver knows a hub's request by exactly these. */
export const KEY_USAGES = ['digital signature', 'key encipherment'];

export interface CertificateRequest extends Subject {
  readonly signerName: string;
  readonly usages: readonly string[];
}

/** Makes a key, submits a CSR for it and waits, through outages, until it is signed. A refusal rejects. */
export async function requestCertificate(
  handle: Handler,
  { signerName, usages, ...subject }: CertificateRequest,
  { signal, log }: { signal: AbortSignal; log: Log },
): Promise<KeyPair> {
  const { pem, key } = await make({ make: 'csr', ...subject });
  const name = `outpost-${randomBytes(6).toString('hex')}`;
  const json = { metadata: { name }, spec: { request: btoa(pem), signerName, usages } };
  let submitted = false;
  for (let round = 1; ; round++) {
    try {
      if (submitted) {
        const cert = issued(await callJson(handle, 'GET', `${CSRS}/${name}`, { signal }));
        if (cert) return { cert, key };
      } else {
        await callJson(handle, 'POST', CSRS, { signal, json });
        submitted = true;
        log.info({ csr: name, signerName }, 'waiting for a certificate signing request to be approved');
      }
    } catch (error) {
      const code = error instanceof StatusError ? error.status.code : 0;
      // An earlier attempt arrived, and its answer was lost.
      if (code === 409) submitted = true;
      else if (code < 500 && code !== 429) throw error;
    }
    await sleep(backOff(POLLS, round), undefined, { signal });
  }
}

function issued({ metadata, status }: CertificateSigningRequest): string | undefined {
  const refusal = status?.conditions?.find(({ type }) => type === 'Denied' || type === 'Failed');
  if (refusal) throw new Error(`CSR ${metadata?.name}: ${refusal.type}: ${refusal.message ?? refusal.reason}`);
  return status?.certificate && atob(status.certificate);
}
