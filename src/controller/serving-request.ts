import { isIP, SocketAddress } from 'node:net';
import { isDeepStrictEqual } from 'node:util';
import { CertificationRequest, type CertificationRequestInfo } from '@peculiar/asn1-csr';
import { AsnConvert } from '@peculiar/asn1-schema';
import { Extensions, id_ce_subjectAltName, SubjectAlternativeName } from '@peculiar/asn1-x509';
import type { CertificateSigningRequestSpec } from 'kubernetes-types/certificates/v1.d.ts';
import { SERVICE_NAMES } from '../kube/objects.ts';

export const SIGNER = 'kubernetes.io/kubelet-serving';

const USAGES = ['digital signature', 'key encipherment', 'server auth'];
const ORGANIZATION = '2.5.4.10';
const COMMON_NAME = '2.5.4.3';
const EXTENSION_REQUEST = '1.2.840.113549.1.9.14';
/** One block and nothing around it, so that the signer cannot read another request than the one that is judged. */
const ONE_BLOCK = /^-----BEGIN CERTIFICATE REQUEST-----\r?\n([A-Za-z0-9+/=\r\n]+)-----END CERTIFICATE REQUEST-----\s*$/;
const MAX_REQUEST_LENGTH = 16 << 10;

/** Why this is not a hub's request for its own serving certificate, within these addresses; undefined if it is. */
export function objectionTo(spec: CertificateSigningRequestSpec, addresses: readonly string[]): string | undefined {
  const { username = '', groups = [], usages = [] } = spec;
  if (spec.signerName !== SIGNER) return 'it is for another signer';
  if (!username.startsWith('system:node:') || !groups.includes('system:nodes')) return 'it does not come from a node';
  if (!usages.includes('server auth') || usages.some((usage) => !USAGES.includes(usage))) return 'its usages are wrong';
  const base64 = spec.request.length <= MAX_REQUEST_LENGTH && ONE_BLOCK.exec(atob(spec.request))?.[1];
  if (!base64) return 'it is not one PEM block of the usual size';
  try {
    const { certificationRequestInfo } = AsnConvert.parse(Buffer.from(base64, 'base64'), CertificationRequest);
    return objectionToContent(certificationRequestInfo, username, addresses);
  } catch {
    return 'it is malformed';
  }
}

function objectionToContent(
  request: CertificationRequestInfo,
  username: string,
  addresses: readonly string[],
): string | undefined {
  const subject = [...request.subject]
    .flat()
    .map(({ type, value }) => `${type}=${value.utf8String ?? value.printableString}`);
  const expected = [`${ORGANIZATION}=system:nodes`, `${COMMON_NAME}=${username}`];
  if (!isDeepStrictEqual(subject, expected)) return 'its subject is not the node that sent it';

  const attribute = only(request.attributes);
  const value = attribute?.type === EXTENSION_REQUEST ? only(attribute.values) : undefined;
  const extension = value && only(AsnConvert.parse(value, Extensions));
  if (extension?.extnID !== id_ce_subjectAltName) return 'it does not ask for names alone';

  const names = AsnConvert.parse(extension.extnValue, SubjectAlternativeName);
  for (const { dNSName, iPAddress } of names) {
    const ours = iPAddress
      ? addresses.map(canonical).includes(canonical(iPAddress))
      : SERVICE_NAMES.includes(dNSName ?? '');
    if (!ours) return `it asks for ${JSON.stringify(dNSName ?? iPAddress ?? 'another kind of name')}`;
  }
  return names.some(({ dNSName }) => dNSName) ? undefined : "it does not ask for the API's names";
}

function only<T>(items: readonly T[]): T | undefined {
  return items.length === 1 ? items[0] : undefined;
}

function canonical(address: string): string {
  return isIP(address) === 6 ? new SocketAddress({ address, family: 'ipv6' }).address : address;
}
