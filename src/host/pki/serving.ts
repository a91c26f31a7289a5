import type { X509Certificate } from 'node:crypto';
import { join } from 'node:path';
import type { Clock } from '../../base/clock.ts';
import { Notifier } from '../../base/notifier.ts';
import { SettingError } from '../../base/setting-error.ts';
import { gauge, type Log, type Metric, type Observable } from '../../base/telemetry.ts';
import type { Cluster } from '../../kube/credentials.ts';
import type { Handler } from '../../kube/handler.ts';
import { SERVICE_NAMES } from '../../kube/objects.ts';
import { callJson } from '../../kube/own-request.ts';
import { KeptCertificate } from './kept-certificate.ts';
import { certificatesIn, type KeyPair, readKeyPair, validityOf } from './key-pair.ts';
import { covers, type LocalCa } from './local-ca.ts';

const CHECK_MS = 5000;

export interface ServingSettings {
  readonly rootDir: string;
  readonly servingCert: 'local' | 'cluster';
  readonly tlsCertFile?: string;
  readonly tlsPrivateKeyFile?: string;
  /** The hub's address for pods. */
  readonly address: string;
  readonly cluster: Cluster;
}

export interface ServingOptions extends ServingSettings {
  readonly nodeName: string;
  readonly log: Log;
  readonly clock: Clock;
}

export interface ServingReport {
  /** Where the certificate in use is from. */
  readonly source: 'local' | 'cluster' | 'file';
  /** Of the cluster-signed one, in use or not. The local one never expires. */
  readonly expires?: string;
  readonly problem?: string;
}

/** The pair that --tls-cert-file names, if any. Throws a `SettingError` where pods could not trust it. */
export function readGivenPair(settings: ServingSettings): KeyPair | undefined {
  const { tlsCertFile, tlsPrivateKeyFile, servingCert, address } = settings;
  const clusterCa = settings.cluster.ca;
  if (!tlsCertFile) {
    if (tlsPrivateKeyFile) throw new SettingError('--tls-private-key-file needs --tls-cert-file');
    return undefined;
  }
  try {
    if (servingCert === 'cluster') throw new Error('it cannot be combined with --serving-cert=cluster');
    const pair = readKeyPair(tlsCertFile, tlsPrivateKeyFile);
    const chain = certificatesIn(pair.cert);
    if (!covers(chain[0] as X509Certificate, [address])) {
      throw new Error(`${tlsCertFile} is not valid for ${address}, the hub's address for pods`);
    }
    if (clusterCa && !certificatesIn(clusterCa).some((ca) => chain.some((one) => one.verify(ca.publicKey)))) {
      throw new Error(`${tlsCertFile} is not signed by the cluster's CA, so pods would not trust it`);
    }
    return pair;
  } catch (error) {
    throw new SettingError(`--tls-cert-file: ${(error as Error).message}`);
  }
}

/** What pods are shown: a certificate signed by the cluster while there is a valid one, else the local CA's. */
export class ServingCertificate extends Notifier implements Observable<ServingReport> {
  current: KeyPair;
  readonly #options: ServingOptions;
  readonly #local: KeyPair;
  readonly #send: Handler;
  readonly #kept: KeptCertificate | undefined;
  #given: KeyPair | undefined;
  #givenProblem: string | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(options: ServingOptions, local: LocalCa, send: Handler) {
    super();
    const { rootDir, servingCert, address, log, clock } = options;
    this.#local = local.serving;
    this.#send = send;
    this.#options = options;
    this.#given = readGivenPair(options);
    if (servingCert === 'cluster') {
      this.#kept = new KeptCertificate({
        file: join(rootDir, 'pki/cluster-serving.pem'),
        what: 'serving certificate',
        log,
        clock,
        obtain: (signal): Promise<KeyPair> => this.#request(signal),
        suits: (certificate): boolean => covers(certificate, [address]),
        onChange: (): void => this.#choose(),
      });
    }
    this.current = this.#valid() ?? local.serving;
  }

  /** Whether pods that know only the cluster's CA can trust the hub now. */
  get clusterSigned(): boolean {
    return this.current !== this.#local;
  }

  start(): void {
    if (!this.#kept && !this.#given) return;
    if (!this.clusterSigned) this.#warn();
    this.#kept?.start();
    this.#timer = setInterval(() => this.#choose(), CHECK_MS).unref();
  }

  close(): void {
    this.#kept?.close();
    clearInterval(this.#timer);
  }

  report(): ServingReport {
    const signed = this.#signed();
    return {
      source: !this.clusterSigned ? 'local' : this.#kept ? 'cluster' : 'file',
      expires: signed && new Date(validityOf(signed.cert).to).toISOString(),
      problem: this.#problem(),
    };
  }

  metrics(): Metric[] {
    const { expires, problem } = this.report();
    return [
      gauge(
        'outpost_serving_certificate_expiry_timestamp_seconds',
        "When the cluster-signed serving certificate expires. The local CA's never does.",
        expires ? Date.parse(expires) / 1000 : undefined,
      ),
      gauge(
        'outpost_serving_certificate_ok',
        'Whether pods are shown the kind of certificate that the settings ask for, and it can be renewed.',
        problem ? 0 : 1,
      ),
    ];
  }

  #signed(): KeyPair | undefined {
    return this.#kept?.current ?? this.#given;
  }

  /** Pods share this machine's clock, so it is the one to judge by even when it is wrong. */
  #valid(): KeyPair | undefined {
    const signed = this.#signed();
    const validity = signed && validityOf(signed.cert);
    const now = this.#options.clock.date();
    return validity && validity.from <= now && now < validity.to ? signed : undefined;
  }

  #problem(): string | undefined {
    const problem = this.#kept?.problem ?? this.#givenProblem;
    if (problem || this.clusterSigned) return problem;
    if (this.#signed()) return "the cluster-signed certificate is not valid by this machine's clock";
    return this.#kept && 'its CSR awaits approval: see kubectl get csr, or run outpost controller';
  }

  #choose(): void {
    if (this.#given) this.#reread();
    const next = this.#valid() ?? this.#local;
    if (next.cert === this.current.cert) return;
    this.current = next;
    if (this.clusterSigned) this.#options.log.info(this.report(), 'serving pods a new cluster-signed certificate');
    else this.#warn();
    this.notify();
  }

  #warn(): void {
    this.#options.log.warn({ why: this.#problem() }, "serving pods the local CA's certificate for now");
  }

  /** Two files are not replaced in one step, so a pair that does not fit leaves the last one in use. */
  #reread(): void {
    try {
      this.#given = readGivenPair(this.#options);
      this.#givenProblem = undefined;
    } catch (error) {
      if (!this.#givenProblem) this.#options.log.warn({ error }, 'keeping the serving certificate that was read last');
      this.#givenProblem = (error as Error).message;
    }
  }

  async #request(signal: AbortSignal): Promise<KeyPair> {
    const send = this.#send;
    const { nodeName, address, log } = this.#options;
    const { KEY_USAGES, requestCertificate } = await import('./csr.ts');
    const path = '/api/v1/namespaces/default/services/kubernetes';
    const { spec } = await callJson<{ spec: { clusterIPs: string[] } }>(send, 'GET', path, { signal });
    const request = {
      commonName: `system:node:${nodeName}`,
      organizations: ['system:nodes'],
      names: [address, ...spec.clusterIPs, ...SERVICE_NAMES],
      signerName: 'kubernetes.io/kubelet-serving',
      usages: [...KEY_USAGES, 'server auth'],
    };
    return requestCertificate(send, request, { signal, log });
  }
}
