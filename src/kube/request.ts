import { parseDuration } from './duration.ts';
import type { Selectors } from './selectors.ts';
import { StatusError } from './status.ts';

export type Verb = 'get' | 'list' | 'watch' | 'create' | 'update' | 'patch' | 'delete' | 'deletecollection' | 'other';

export interface Resource {
  readonly group: string;
  readonly version: string;
  readonly resource: string;
}

/** What a path addresses. A part that it lacks is "". */
export interface Target extends Resource {
  readonly namespace: string;
  readonly name: string;
  readonly subresource: string;
}

/** A request's query parameters, as the server understands them. One that is absent is "", 0 or false. */
export interface ReadOptions {
  readonly labelSelector: string;
  readonly fieldSelector: string;
  readonly resourceVersion: string;
  readonly resourceVersionMatch: string;
  readonly limit: number;
  readonly continue: string;
  readonly timeoutSeconds: number;
  readonly allowWatchBookmarks: boolean;
  /** Absent differs from false: a watch with no resourceVersion then starts with the present objects. */
  readonly sendInitialEvents: boolean | undefined;
  /** The parameter `timeout`, in milliseconds. */
  readonly timeoutMs: number;
  readonly pretty: boolean;
  readonly dryRun: boolean;
  /** It has a parameter that the hub does not know, or cannot read. Only the server can say what such a read means. */
  readonly opaque: boolean;
}

/** A method and URL, parsed the way kube-apiserver parses them. */
export interface RequestInfo {
  readonly method: string;
  /** Path and query, byte for byte as they go upstream. */
  readonly url: string;
  readonly verb: Verb;
  /** Absent for discovery, `/version`, `/healthz` and the like. */
  readonly target: Target | undefined;
  readonly options: ReadOptions;
  readonly query: Query;
}

const VERBS = new Map<string, Verb>([
  ['GET', 'get'],
  ['POST', 'create'],
  ['PUT', 'update'],
  ['PATCH', 'patch'],
  ['DELETE', 'delete'],
]);

/** The parameters of a read whose effect the hub knows. `includeObject` shapes only a Table. */
const KNOWN_PARAMETERS = new Set([
  ...['labelSelector', 'fieldSelector', 'resourceVersion', 'resourceVersionMatch', 'limit', 'continue'],
  ...['watch', 'allowWatchBookmarks', 'sendInitialEvents', 'timeoutSeconds', 'timeout', 'pretty', 'includeObject'],
]);

/** Throws a 400 for a URL that the hub and the server might read differently. */
export function parseRequestInfo(method: string, url: string): RequestInfo {
  const [path, query] = splitUrl(url);
  const { target, watchPath } = parsePath(path);
  let verb = VERBS.get(method) ?? 'other';
  // What follows `proxy` belongs to another server, whose query may hold anything.
  const read = verb === 'get' && target !== undefined && target.subresource === '';
  const params = read && query !== '' ? parseQuery(query) : undefined;
  if (verb === 'get' && watchPath) verb = 'watch';
  else if (verb === 'get' && target?.name === '') verb = parseFlag(params?.get('watch')) ? 'watch' : 'list';
  else if (verb === 'delete' && target?.name === '') verb = 'deletecollection';
  const options = query === '' ? NO_OPTIONS : readOptions(path, params, params ?? new URLSearchParams(query));
  return { method, url, verb, target, options, query: queryOf(verb, target, options) };
}

/** Which objects a read asks for. A part that does not narrow it is "". */
export interface Query extends Resource, Selectors {
  readonly namespace: string;
  readonly name: string;
}

const NO_RESOURCE = { group: '', version: '', resource: '', namespace: '', name: '' };
/** How kubelet asks for each ConfigMap and Secret. */
const BY_NAME = /^metadata\.name==?([^,=\\]+)$/;

function queryOf(verb: Verb, target: Target | undefined, options: ReadOptions): Query {
  const { group, version, resource, namespace, name } = target ?? NO_RESOURCE;
  const { labelSelector, fieldSelector } = verb === 'get' ? { labelSelector: '', fieldSelector: '' } : options;
  const selected = name === '' ? BY_NAME.exec(fieldSelector)?.[1] : undefined;
  return {
    group,
    version,
    resource,
    namespace,
    name: selected ?? name,
    labelSelector,
    fieldSelector: selected ? '' : fieldSelector,
  };
}

export function splitUrl(url: string): [path: string, query: string] {
  const mark = url.indexOf('?');
  return mark < 0 ? [url, ''] : [url.slice(0, mark), url.slice(mark + 1)];
}

/** The same request with these query parameters set or, where undefined, removed. */
export function withQuery<T extends RequestInfo>(request: T, changes: Record<string, string | undefined>): T {
  const [path, query] = splitUrl(request.url);
  const params = new URLSearchParams(query);
  for (const [name, value] of Object.entries(changes)) {
    if (value === undefined) params.delete(name);
    else params.set(name, value);
  }
  return { ...request, ...parseRequestInfo(request.method, params.size > 0 ? `${path}?${params}` : path) };
}

export function pathOf({ group, version, namespace, resource, name, subresource }: Resource & Partial<Target>): string {
  const parts = [
    group ? 'apis' : 'api',
    group,
    version,
    namespace && 'namespaces',
    namespace,
    resource,
    name,
    subresource,
  ];
  return parts.map((part) => (part ? `/${encodeURIComponent(part)}` : '')).join('');
}

/** As kubectl and RBAC messages spell it: `pods`, `endpointslices.discovery.k8s.io`. */
export function qualifiedName({ group, resource }: Pick<Resource, 'group' | 'resource'>): string {
  return group ? `${resource}.${group}` : resource;
}

export function isRead({ verb }: RequestInfo): boolean {
  return verb === 'get' || verb === 'list' || verb === 'watch';
}

const LONG_RUNNING = new Set(['attach', 'exec', 'log', 'portforward', 'proxy']);

/** Whether the answer may go on, or stay silent, for any length of time. */
export function isLongRunning({ verb, target }: RequestInfo): boolean {
  return verb === 'watch' || LONG_RUNNING.has(target?.subresource ?? '');
}

export function agentOf(userAgent: string): string {
  const slash = userAgent.indexOf('/');
  return (slash < 0 ? userAgent : userAgent.slice(0, slash)).trim().toLowerCase();
}

function parsePath(path: string): { target?: Target; watchPath?: boolean } {
  if (!path.startsWith('/')) throw badUrl('the path does not start with a slash');
  const segments = path.slice(1, path.endsWith('/') ? -1 : undefined).split('/');
  const parts = path.includes('%') ? segments.map(decode) : segments;
  const root = parts[0] === 'api' ? 2 : parts[0] === 'apis' ? 3 : parts.length;
  const watchPath = parts[root] === 'watch';
  let at = watchPath ? root + 1 : root;
  const inNamespace = parts[at] === 'namespaces' && !['status', 'finalize', undefined].includes(parts[at + 2]);
  const namespace = inNamespace ? (parts[at + 1] as string) : '';
  if (inNamespace) at += 2;
  const [resource, name = '', subresource = ''] = parts.slice(at, at + 3);

  const checked = subresource === 'proxy' ? parts.slice(0, at + 3) : parts;
  if (path !== '/' && checked.some((part) => part === '' || part === '.' || part === '..' || part.includes('/'))) {
    throw badUrl('the path has an empty segment, a dot segment or an encoded slash');
  }
  if (resource === undefined) return {};
  const group = root === 3 ? (parts[1] as string) : '';
  const version = parts[root - 1] as string;
  // The server authorises what is left of a longer path, but routes the whole of it.
  const rest = subresource === 'proxy' ? subresource : parts.slice(at + 2).join('/');
  return { target: { group, version, resource, namespace, name, subresource: rest }, watchPath };
}

function parseQuery(query: string): URLSearchParams {
  // Go drops a parameter with a semicolon or a broken escape, where other parsers keep it.
  if (query.includes(';')) throw badUrl('the query has a semicolon; write it as %3B');
  decode(query);
  return new URLSearchParams(`&${query}`);
}

function decode(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    throw badUrl('a percent escape is malformed');
  }
}

function badUrl(why: string): StatusError {
  return new StatusError(400, 'BadRequest', `outpost refuses this URL: ${why}`);
}

/** Kubernetes takes any value but "0" and "false" for true, an empty one too. */
function parseFlag(value: string | null | undefined): boolean | undefined {
  return value == null ? undefined : value !== '0' && value.toLowerCase() !== 'false';
}

function parseCount(params: URLSearchParams, name: string): number {
  const value = params.get(name) ?? '0';
  if (!/^[+-]?\d{1,18}$/.test(value)) throw badUrl(`${name} is not a whole number`);
  return Math.max(0, Number(value));
}

/** `params` is given for a get, list or watch of objects. Any request has `common`. */
function readOptions(path: string, params = NO_PARAMETERS, common = NO_PARAMETERS): ReadOptions {
  const timeoutMs = parseDuration(common.get('timeout') || '0');
  let opaque = timeoutMs === undefined;
  for (const name of common.keys()) {
    opaque ||= !KNOWN_PARAMETERS.has(name) && !(name === 'hash' && path.startsWith('/openapi/v3/'));
  }
  return {
    labelSelector: params.get('labelSelector') ?? '',
    fieldSelector: params.get('fieldSelector') ?? '',
    resourceVersion: params.get('resourceVersion') ?? '',
    resourceVersionMatch: params.get('resourceVersionMatch') ?? '',
    limit: parseCount(params, 'limit'),
    continue: params.get('continue') ?? '',
    timeoutSeconds: parseCount(params, 'timeoutSeconds'),
    allowWatchBookmarks: parseFlag(params.get('allowWatchBookmarks')) ?? false,
    sendInitialEvents: parseFlag(params.get('sendInitialEvents')),
    timeoutMs: timeoutMs ?? 0,
    pretty: common.has('pretty'),
    dryRun: common.has('dryRun'),
    opaque,
  };
}

const NO_PARAMETERS = new URLSearchParams();
const NO_OPTIONS = readOptions('');

export function renewsLease({ verb, target }: RequestInfo): boolean {
  return verb === 'update' && target?.resource === 'leases';
}
