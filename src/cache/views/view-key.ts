import { NODE } from '../../auth/principal.ts';
import { type ApiRequest, header } from '../../kube/handler.ts';
import { HUB_AGENT } from '../../kube/own-request.ts';
import { isRead, type Query, splitUrl, withQuery } from '../../kube/request.ts';
import { type Encoding, type MediaRange, parseAccept } from '../../wire/encoding.ts';
import { objectIn } from '../../wire/framing.ts';

/** The principal that a view belongs to, and the agent for which it was first kept. */
export interface Reader {
  readonly owner: string;
  readonly user: string;
  readonly agent: string;
}

/** Whole objects, their metadata, or bytes that answer only the very same request: a Table, YAML, discovery. */
export type Form = 'objects' | 'metadata' | 'document';

/** Whose view it is, and of what. */
export interface ViewKey extends Reader {
  /** A watch extends the view of its list. */
  readonly verb: 'get' | 'list';
  readonly scope: Query;
  readonly form: Form;
  /** A document has none. */
  readonly encoding?: Encoding;
  /** A document's URL and Accept. */
  readonly request?: string;
}

export function viewKeyOf(
  { owner, user, agent }: Reader,
  request: ApiRequest,
  query: Query,
  form: Form,
  encoding?: Encoding,
): ViewKey {
  const verb = request.verb === 'list' || request.verb === 'watch' ? 'list' : 'get';
  if (form !== 'document') return { owner, user, agent, verb, scope: query, form, encoding };
  return { owner, user, agent, verb, scope: query, form, request: documentKey(request) };
}

/** A document answers only requests with the same URL and Accept. */
export function documentKey(request: ApiRequest): string {
  const { url } = withQuery(request, { timeout: undefined, timeoutSeconds: undefined });
  return `${request.verb === 'create' ? 'POST ' : ''}${url} ${header(request.headers, 'accept')}`;
}

export function idOf({ owner, agent, verb, scope, form, encoding, request }: ViewKey): string {
  const { group, version, resource, namespace, name, labelSelector, fieldSelector } = scope;
  const parts = [verb, group, version, resource, namespace, name, labelSelector, fieldSelector];
  return JSON.stringify([owner, agent, ...parts, form, request ?? encoding]);
}

/** The agent of the shared views. No User-Agent can claim it, since an agent ends at the first slash. */
export const SHARED_AGENT = `${HUB_AGENT}/shared`;

/** Whether the hub asks for itself: for a filter's input, or to fill a shared view. */
export function isHubsOwn({ owner, agent }: Pick<Reader, 'owner' | 'agent'>): boolean {
  return owner === NODE.owner && (agent === HUB_AGENT || agent === SHARED_AGENT);
}

export const KUBELET: Reader = { ...NODE, agent: 'kubelet' };

/** Whether it is all of one node's pods. */
export function selectsNodesPods({ group, resource, namespace, name, labelSelector, fieldSelector }: Query): boolean {
  const whole = group + namespace + name + labelSelector === '';
  return whole && resource === 'pods' && /^spec\.nodeName==?[^,]+$/.test(fieldSelector);
}

export function isKubeletsPodList(key: ViewKey): boolean {
  return isKubelet(key) && key.verb === 'list' && key.form === 'objects' && selectsNodesPods(key.scope);
}

export function isKubelet({ owner, agent }: Pick<Reader, 'owner' | 'agent'>): boolean {
  return owner === NODE.owner && agent === 'kubelet';
}

/** Whether it is the node's, which no pod may crowd out. */
export function isVital({ owner }: Pick<Reader, 'owner'>): boolean {
  return owner === NODE.owner;
}

export function acceptedBy(request: ApiRequest): readonly MediaRange[] {
  return parseAccept(header(request.headers, 'accept'));
}

export function formOf(request: ApiRequest, range: MediaRange | undefined): Form {
  if (!range?.encoding || request.target?.subresource !== '') return 'document';
  if (range.as === '') return 'objects';
  return range.as === `PartialObjectMetadata${request.verb === 'list' ? 'List' : ''}` && /v=v1\b/.test(range.text)
    ? 'metadata'
    : 'document';
}

const DESCRIPTIONS =
  /^\/(version|apis?(\/[^/]+){0,2}|openapi\/.+|\.well-known\/openid-configuration|openid\/v1\/jwks)\/?$/;
/** What a view's description holds is in memory, and a client chooses it. */
const MAX_REQUEST_LENGTH = 2048;

/** Reads of state. Logs, health checks and whatever lies behind `proxy` are about the moment. */
export function isKeptRead(request: ApiRequest): boolean {
  const { target, url, options } = request;
  if (!isRead(request) || options.opaque) return false;
  if (lengthOf(request) > MAX_REQUEST_LENGTH) return false;
  if (!target) return DESCRIPTIONS.test(splitUrl(url)[0]);
  return target.subresource === '' || target.subresource === 'status' || target.subresource === 'scale';
}

/** Not the node's: after a 409, kubelet would take itself for registered, although its Node may have been deleted. */
export function isKeptCreate({ verb, target, caller }: ApiRequest): boolean {
  return verb === 'create' && target?.name === '' && caller.kind === 'token';
}

/** The object that a create names. Undefined where the hub cannot read its name. */
export function createdBy(request: ApiRequest): Query | undefined {
  const { headers, body, query } = request;
  const name = Buffer.isBuffer(body) && objectIn({ headers, body }, ({ meta }) => meta.name);
  return name && lengthOf(request) + name.length <= MAX_REQUEST_LENGTH ? { ...query, name } : undefined;
}

function lengthOf({ url, agent, headers }: ApiRequest): number {
  return url.length + agent.length + header(headers, 'accept').length;
}
