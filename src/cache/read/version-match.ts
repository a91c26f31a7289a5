import { namesVersion } from '../../kube/query.ts';
import type { RequestInfo } from '../../kube/request.ts';

/** The state of the cluster that a read asks for. */
export type VersionMatch =
  | { readonly at: 'latest' | 'any' }
  | { readonly at: 'notBefore'; readonly version: string }
  /** `start` is where the next page of a list begins. */
  | { readonly at: 'exactly'; readonly version: string; readonly start?: string }
  /** For a watch: the changes since then, and no initial events. */
  | { readonly at: 'after'; readonly version: string };

const TOKEN_VERSION = 'meta.k8s.io/v1';

/** Undefined for parameters that the server would refuse, or that only it can judge. */
export function versionMatchOf({ verb, options }: RequestInfo): VersionMatch | undefined {
  const { resourceVersion: version, resourceVersionMatch: match, sendInitialEvents, limit } = options;
  if (!/^\d{0,20}$/.test(version) || options.opaque) return undefined;
  const named = namesVersion(version);
  const loosely: VersionMatch = named ? { at: 'notBefore', version } : { at: version === '' ? 'latest' : 'any' };
  if (verb === 'get') return loosely;
  if (verb === 'watch') {
    if (match !== (sendInitialEvents === undefined ? '' : 'NotOlderThan') || options.continue !== '') return undefined;
    return named && !sendInitialEvents ? { at: 'after', version } : loosely;
  }
  if (sendInitialEvents !== undefined) return undefined;
  if (options.continue !== '') return match === '' && !named ? readToken(options.continue) : undefined;
  if (match === 'Exact' || (match === '' && named && limit > 0)) return named ? { at: 'exactly', version } : undefined;
  return match === '' || (match === 'NotOlderThan' && version !== '') ? loosely : undefined;
}

/** In the server's own format, so a list that began offline can go on online, and the reverse. */
export function continueToken(version: string, lastKey: string): string {
  const token = `{"v":"${TOKEN_VERSION}","rv":${BigInt(version)},"start":${JSON.stringify(`${lastKey}\0`)}}`;
  return Buffer.from(token).toString('base64url');
}

function readToken(token: string): VersionMatch | undefined {
  try {
    const { v, rv, start } = JSON.parse(Buffer.from(token, 'base64url').toString());
    const valid = v === TOKEN_VERSION && Number.isSafeInteger(rv) && rv > 0 && typeof start === 'string';
    return valid ? { at: 'exactly', version: String(rv), start } : undefined;
  } catch {
    return undefined;
  }
}
