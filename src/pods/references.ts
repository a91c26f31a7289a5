import type { Container, PersistentVolume, PersistentVolumeClaim, Pod } from 'kubernetes-types/core/v1.js';
import { type ApiRequest, type ApiResponse, header } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import { pathOf } from '../kube/request.ts';
import { contentTypeOf, formatOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse } from '../wire/framing.ts';
import { type RawObject, readObject } from '../wire/raw-object.ts';

/** An object that kubelet reads before it starts a pod. An optional one too: kubelet must learn that it is absent. */
export interface PodReference {
  readonly resource: 'configmaps' | 'secrets' | 'persistentvolumeclaims' | 'persistentvolumes';
  readonly namespace: string;
  readonly name: string;
}

export interface PodReferences {
  readonly uid: string;
  readonly namespace: string;
  readonly name: string;
  readonly account: string;
  /** Its claims' volumes, and their Secrets, follow from `needsBehind`. */
  readonly references: readonly PodReference[];
  /** Its ResourceClaims, by `nameOfReference`. They are only kept, since they do not change under a pod. */
  readonly devices: readonly string[];
}

const CONTAINERS = ['containers', 'initContainers', 'ephemeralContainers'] as const;
type Claims = { readonly resourceClaimName?: string }[];
const podFields = fields<Pod & { spec?: { resourceClaims?: Claims }; status?: { resourceClaimStatuses?: Claims } }>([
  ...['serviceAccountName', 'volumes', 'imagePullSecrets', 'resourceClaims'].map((field) => `spec.${field}`),
  ...CONTAINERS.flatMap((kind) => [`spec.${kind}.env.valueFrom`, `spec.${kind}.envFrom`]),
  'status.phase',
  'status.resourceClaimStatuses',
]);
const specField = fields<PersistentVolume & PersistentVolumeClaim>(['spec']);

/** The fields by which a volume's source names a Secret that kubelet reads. */
interface SecretUser {
  readonly secretName?: string;
  readonly secretNamespace?: string;
  readonly secretRef?: SecretReference;
  readonly nodePublishSecretRef?: SecretReference;
  readonly nodeStageSecretRef?: SecretReference;
}

interface SecretReference {
  readonly name?: string;
  readonly namespace?: string;
}

export function referencesOf(object: RawObject): PodReferences {
  const { uid, namespace, name } = object.meta;
  const { spec, status } = podFields.read(object);
  const volumes = spec?.volumes ?? [];
  const containers = CONTAINERS.flatMap((kind): Container[] => spec?.[kind] ?? []);
  const values = containers.flatMap(({ env = [] }) => env.map(({ valueFrom }) => valueFrom));
  const sources = containers.flatMap(({ envFrom = [] }) => envFrom);
  const projected = volumes.flatMap((volume) => volume.projected?.sources ?? []);
  const named = (resource: PodReference['resource'], references: ({ name?: string } | undefined)[]): PodReference[] =>
    references.flatMap((reference) => (reference?.name ? [{ resource, namespace, name: reference.name }] : []));

  const references = [
    ...named('configmaps', [
      ...[...volumes, ...projected].map((it) => it.configMap),
      ...values.map((it) => it?.configMapKeyRef),
      ...sources.map((it) => it.configMapRef),
    ]),
    ...named('secrets', [
      ...projected.map((it) => it.secret),
      ...values.map((it) => it?.secretKeyRef),
      ...sources.map((it) => it.secretRef),
      ...(spec?.imagePullSecrets ?? []),
    ]),
    ...volumes.flatMap((volume) => volumeSecrets(volume, namespace)),
    ...named(
      'persistentvolumeclaims',
      volumes.map((it) => ({ name: it.ephemeral ? `${name}-${it.name}` : it.persistentVolumeClaim?.claimName })),
    ),
  ];
  const claims: Claims = [...(spec?.resourceClaims ?? []), ...(status?.resourceClaimStatuses ?? [])];
  const devices = claims.map((claim) =>
    nameOfReference({ resource: 'resourceclaims', namespace, name: claim.resourceClaimName ?? '' }),
  );
  const finished = status?.phase === 'Succeeded' || status?.phase === 'Failed';
  return {
    uid,
    namespace,
    name,
    account: spec?.serviceAccountName || 'default',
    references: finished ? [] : references,
    devices,
  };
}

/** What a claim or a volume leads to. */
export function referencesBehind({ resource }: PodReference, object: RawObject): PodReference[] {
  const { spec } = specField.read(object);
  if (resource === 'persistentvolumes') return volumeSecrets(spec ?? {}, spec?.claimRef?.namespace ?? '');
  return spec?.volumeName ? [{ resource: 'persistentvolumes', namespace: '', name: spec.volumeName }] : [];
}

export function nameOfReference({ resource, namespace, name }: Record<keyof PodReference, string>): string {
  return `${resource}/${namespace}/${name}`;
}

function volumeSecrets(volume: object, namespace: string): PodReference[] {
  return Object.values(volume)
    .flatMap((source: SecretUser | null) => [
      { name: source?.secretName, namespace: source?.secretNamespace },
      source?.secretRef,
      source?.nodePublishSecretRef,
      source?.nodeStageSecretRef,
    ])
    .flatMap((it): PodReference[] =>
      it?.name ? [{ resource: 'secrets', namespace: it.namespace || namespace, name: it.name }] : [],
    );
}

/** The request by which kubelet reads it. */
export function requestFor({ resource, namespace, name }: PodReference, signal: AbortSignal): ApiRequest {
  const place = { group: '', version: 'v1', resource, namespace };
  const listed = resource === 'configmaps' || resource === 'secrets';
  const url = listed
    ? `${pathOf(place)}?fieldSelector=${encodeURIComponent(`metadata.name=${name}`)}`
    : pathOf({ ...place, name });
  const headers = { accept: `${contentTypeOf('protobuf')}, ${contentTypeOf('json')}` };
  return { ...ownRequest('GET', url, { signal, headers }), agent: 'kubelet' };
}

export type Cached = (request: ApiRequest) => Promise<ApiResponse | undefined>;

/** The needs, followed through claims and volumes as far as the cache has them. */
export async function withReferencesBehind(
  references: readonly PodReference[],
  cached: Cached,
): Promise<PodReference[]> {
  const all = [...references];
  for (const reference of all) {
    if (reference.resource === 'configmaps' || reference.resource === 'secrets') continue;
    const response = await cached(requestFor(reference, AbortSignal.abort()));
    const format = response?.status === 200 && formatOf(header(response.headers, 'content-type'));
    if (format)
      all.push(...referencesBehind(reference, readObject(format.encoding, (await bufferResponse(response)).body)));
  }
  return all;
}
