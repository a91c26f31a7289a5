import { randomBytes } from 'node:crypto';
import { type ApiResponse, header } from '../kube/handler.ts';
import { pathOf, type Target } from '../kube/request.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { objectIn } from '../wire/framing.ts';
import type { Write } from './write.ts';

/** An Event's create or patch, in the form in which it waits on disk. */
export interface QueuedWrite {
  readonly method: string;
  readonly url: string;
  readonly contentType: string;
  readonly userAgent: string;
  /** Base64. */
  readonly body: string;
  /** The path of the Event. */
  readonly event: string;
  /** For a patch: the fields that it sets. A later patch of the same fields makes this one needless. */
  readonly sets?: string;
}

export interface Draft {
  readonly letter: QueuedWrite;
  /** What the author is told once the letter is safe. */
  readonly receipt: ApiResponse;
  /** The name is the hub's, so the server cannot recognise the letter as a repeat of the original request. */
  readonly named?: boolean;
}

const MAX_EVENT_BYTES = 32 << 10;
/** These give the same result when they arrive twice. */
const MERGE_PATCH = /^application\/(strategic-)?merge-patch\+json\s*(;|$)/i;
const QUEUED = { 'cache-status': 'outpost; detail=queued' };

const names = fields<{ metadata?: { name?: string; generateName?: string } }>([
  'metadata.name',
  'metadata.generateName',
]);

/** Undefined for a write that the hub cannot promise to deliver exactly once. */
export function draft(write: Write): Draft | undefined {
  if (write.body.length > MAX_EVENT_BYTES) return undefined;
  return write.verb === 'create' ? draftCreate(write) : draftPatch(write);
}

function draftCreate(write: Write): Draft | undefined {
  const target = write.target as Target;
  return objectIn(write, (object) => {
    const before = names.read(object);
    const { name: given, generateName } = before.metadata ?? {};
    if (!(given || generateName) || ![target.namespace, ''].includes(object.meta.namespace)) return undefined;
    // With a name, a second delivery is refused as a duplicate.
    const name = given || `${generateName}${randomBytes(4).toString('hex')}`;
    const body = given ? write.body : names.write(object, before, { metadata: { name, generateName } }).standalone();
    const receipt = { status: 201, headers: { ...QUEUED, 'content-type': contentTypeOf(object.encoding) }, body };
    return { letter: letterOf(write, body, name), receipt, named: !given };
  });
}

function draftPatch(write: Write): Draft | undefined {
  if (!MERGE_PATCH.test(header(write.headers, 'content-type'))) return undefined;
  const { group, version, namespace, name } = write.target as Target;
  try {
    const patch: unknown = JSON.parse(write.body.toString());
    if (typeof patch !== 'object' || patch === null || Array.isArray(patch)) return undefined;
    const sets = JSON.stringify(patch, (_, value) => (typeof value === 'object' ? value : 0));
    // Recorders keep their own count, and need no more of the answer than that it is an Event.
    const apiVersion = group ? `${group}/${version}` : version;
    const body = Buffer.from(JSON.stringify({ ...patch, kind: 'Event', apiVersion, metadata: { name, namespace } }));
    const receipt = { status: 200, headers: { ...QUEUED, 'content-type': contentTypeOf('json') }, body };
    return { letter: { ...letterOf(write, write.body, name), sets }, receipt };
  } catch {
    return undefined;
  }
}

function letterOf({ method, url, headers, target }: Write, body: Buffer, name: string): QueuedWrite {
  return {
    method,
    url,
    contentType: header(headers, 'content-type'),
    userAgent: header(headers, 'user-agent'),
    body: body.toString('base64'),
    event: pathOf({ ...(target as Target), name }),
  };
}
