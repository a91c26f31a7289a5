import type { CertificateSigningRequest } from 'kubernetes-types/certificates/v1.d.ts';
import type { Service } from 'kubernetes-types/core/v1.d.ts';
import type { Informer } from '../client/informer.ts';
import { callJson } from '../kube/own-request.ts';
import type { Permission } from '../kube/permission.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type ControllerContext, inform } from './context.ts';
import { objectionTo, SIGNER } from './serving-request.ts';
import { WorkQueue } from './work-queue.ts';

const group = 'certificates.k8s.io';
const CSRS = `/apis/${group}/v1/certificatesigningrequests`;

export const APPROVER_PERMISSIONS: readonly Permission[] = [
  { group, resource: 'certificatesigningrequests', verbs: ['list', 'watch'] },
  { group, resource: 'certificatesigningrequests/approval', verbs: ['update'] },
  { group, resource: 'signers', verbs: ['approve'], name: SIGNER },
  { group: '', resource: 'services', verbs: ['get'], name: 'kubernetes', namespace: 'default' },
];

/** Approves the hubs' serving CSRs. It denies nothing: kubelet's own go to the same signer, and are not its business. */
export class Approver {
  readonly pending: Informer<CertificateSigningRequest>;
  readonly reviews: WorkQueue;
  approved = 0;
  ignored = 0;
  readonly #context: ControllerContext;
  readonly #hubAddresses: readonly string[];

  constructor(context: ControllerContext, hubAddresses: readonly string[]) {
    this.#context = context;
    this.#hubAddresses = hubAddresses;
    this.reviews = new WorkQueue(context, 'approve a CSR', (name, signal) => this.#review(name, signal));
    this.pending = inform(context, {
      url: `${CSRS}?fieldSelector=${encodeURIComponent(`spec.signerName=${SIGNER}`)}`,
      encoding: 'json',
      read: readPending,
      changed: (_, before): void => {
        for (const name of before.keys()) this.reviews.add(name);
      },
    });
  }

  async #review(name: string, signal: AbortSignal): Promise<void> {
    const csr = this.pending.items.get(name);
    if (csr === undefined) return;
    const { handle, log } = this.#context;
    const service = await callJson<Service>(handle, 'GET', '/api/v1/namespaces/default/services/kubernetes', {
      signal,
    });
    const objection = objectionTo(csr.spec, [...this.#hubAddresses, ...(service.spec?.clusterIPs ?? [])]);
    if (objection !== undefined) {
      this.ignored++;
      return log.info({ csr: name, user: csr.spec.username, objection }, 'leaving a CSR alone');
    }
    const approval = {
      type: 'Approved',
      status: 'True',
      reason: 'OutpostServing',
      message: "A hub's serving certificate.",
    };
    // The resourceVersion in it ties the approval to the very request that was judged.
    const json = { ...csr, status: { conditions: [approval] } };
    await callJson(handle, 'PUT', `${CSRS}/${encodeURIComponent(name)}/approval`, { signal, json });
    this.approved++;
    log.info({ csr: name, user: csr.spec.username }, 'approved a serving certificate');
  }
}

function readPending({ bytes }: RawObject): CertificateSigningRequest | undefined {
  const csr: CertificateSigningRequest = JSON.parse(bytes.toString());
  return csr.status?.conditions?.length ? undefined : csr;
}
