import { randomBytes } from 'node:crypto';
import { header } from '../../kube/handler.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { fields } from '../../wire/fields.ts';
import { objectIn } from '../../wire/framing.ts';
import { type Draft, queuedWriteOf, type Write, type WriteKind } from '../kind.ts';

const MAX_EVENT_BYTES = 32 << 10;
/** These give the same result when they arrive twice. */
const MERGE_PATCH = /^application\/(strategic-)?merge-patch\+json\s*(;|$)/i;

const names = fields<{ metadata?: { name?: string; generateName?: string } }>([
  'metadata.name',
  'metadata.generateName',
]);

/** The create or patch of an Event, which client-go would drop for good after a 503. */
export const events: WriteKind = {
  name: 'events',
  nodeMayAlways: true,
  matches({ verb, target }): boolean {
    if (target?.resource !== 'events' || verb !== (target.name === '' ? 'create' : 'patch')) return false;
    const { group, version, namespace, subresource } = target;
    return ['', 'events.k8s.io'].includes(group) && version === 'v1' && namespace !== '' && subresource === '';
  },
  scopeOf: ({ group, namespace }) => `${group}/${namespace}`,
  draft(write): Draft | undefined {
    if (write.body.length > MAX_EVENT_BYTES) return undefined;
    return write.verb === 'create' ? draftCreate(write) : draftPatch(write);
  },
};

function draftCreate(write: Write): Draft | undefined {
  return objectIn(write, (object) => {
    const before = names.read(object);
    const { name: given, generateName } = before.metadata ?? {};
    if (!(given || generateName) || ![write.target.namespace, ''].includes(object.meta.namespace)) return undefined;
    // With a name, a second delivery is refused as a duplicate.
    const name = given || `${generateName}${randomBytes(4).toString('hex')}`;
    const body = given ? write.body : names.write(object, before, { metadata: { name, generateName } }).standalone();
    const receipt = { status: 201, headers: { 'content-type': contentTypeOf(object.encoding) }, body };
    return { queued: queuedWriteOf(write, body, name), receipt, named: !given };
  });
}

function draftPatch(write: Write): Draft | undefined {
  if (!MERGE_PATCH.test(header(write.headers, 'content-type'))) return undefined;
  const { group, version, namespace, name } = write.target;
  try {
    const patch: unknown = JSON.parse(write.body.toString());
    if (typeof patch !== 'object' || patch === null || Array.isArray(patch)) return undefined;
    const sets = JSON.stringify(patch, (_, value) => (typeof value === 'object' ? value : 0));
    // Recorders keep their own count, and need no more of the answer than that it is an Event.
    const apiVersion = group ? `${group}/${version}` : version;
    const body = Buffer.from(JSON.stringify({ ...patch, kind: 'Event', apiVersion, metadata: { name, namespace } }));
    const receipt = { status: 200, headers: { 'content-type': contentTypeOf('json') }, body };
    return { queued: { ...queuedWriteOf(write, write.body, name), sets }, receipt };
  } catch {
    return undefined;
  }
}
