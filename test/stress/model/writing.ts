// Writes of every verb, and what their answers tell the caller.
import type { RequestOptions } from '../../support/index.ts';
import { type Caller, whoIs } from './callers.ts';
import { makers, type Resource } from './history.ts';
import { isRefusal, takeEvents } from './reading.ts';
import { accept, anyAgent, anyEncoding, chance, namesIn, pathOfScope, pick, type Scope } from './requests.ts';
import { cluster, counts, history, hub, judge, link, run } from './world.ts';

interface Write extends Scope, RequestOptions {
  verb: string;
  query?: string;
  /** The version that the write is conditional on. */
  expects?: number;
}

let stamps = 0;

/** What each write changes. The stamp shows whether an object's content is that of its version. */
const marks = () => ({
  labels: { run, tier: pick(['front', 'front', 'back', 'side']) },
  annotations: { stamp: `stamp-${++stamps}.` },
});
const typed = (type: string) => ({ 'content-type': `application/${type}` });
const make = (resource: Resource, metadata: any) => makers[resource]({ ...metadata, ...marks() }, hub.nodeName);

function anyWrite(resource: Resource, namespace: string, name: string, known: number): Write {
  const one = { resource, namespace, name };
  const { object } = history.at(resource, name, known);
  const now = { gracePeriodSeconds: 0 };
  const patch = {
    ...one,
    verb: 'patch',
    method: 'PATCH',
    headers: typed('merge-patch+json'),
    body: { metadata: marks() },
  };
  const create = { resource, namespace, verb: 'create', method: 'POST', body: make(resource, { namespace, name }) };
  const remove = { ...one, verb: 'delete', method: 'DELETE', body: now };
  const writes: Write[] = [
    patch,
    patch,
    create,
    create,
    remove,
    { ...patch, headers: typed('apply-patch+yaml'), query: 'fieldManager=model&force=true', body: create.body },
    { ...remove, name: undefined, verb: 'deletecollection', query: pick(['labelSelector=tier%3Dfront', undefined]) },
    pick<Write>([
      { ...create, body: make(resource, { namespace, generateName: `${name}-` }) },
      { ...patch, body: '{"metadata":' },
      { ...patch, query: 'dryRun=All' },
      { ...remove, body: { dryRun: ['All'] } },
    ]),
  ];
  if (object) {
    const { resourceVersion } = object.metadata;
    const expects = Number(resourceVersion);
    const body = { ...object, metadata: { ...object.metadata, ...marks() } };
    writes.push(
      { ...one, verb: 'update', method: 'PUT', body, expects },
      { ...remove, body: { ...now, preconditions: { resourceVersion } }, expects },
    );
  }
  if (resource === 'pods' || resource === 'services') {
    const status = resource === 'pods' ? { message: `${++stamps}` } : { conditions: [condition()] };
    writes.push({ ...patch, subresource: 'status', body: { status } });
  }
  if (resource === 'pods') {
    const body = { apiVersion: 'policy/v1', kind: 'Eviction', metadata: { name }, deleteOptions: now };
    writes.push({ ...create, name, subresource: 'eviction', body });
  }
  return pick(writes);
}

function condition() {
  const lastTransitionTime = '2025-01-01T00:00:00Z';
  return { type: 'Model', status: 'True', reason: 'Model', message: `${++stamps}`, lastTransitionTime };
}

/** Takes in what a write did, and resolves to the names of the objects that it changed. */
async function changesSince(version: number, resource: Resource, namespace: string) {
  await history.catchUp(resource, namespace);
  const names = history.names(resource).filter((name) => history.at(resource, name).version > version);
  const text = names.map((name) => {
    const { version, object } = history.at(resource, name);
    return `${name}@${version} ${object?.metadata.labels.tier ?? 'gone'}`;
  });
  if (names.length > 0) judge.log(`    the cluster has ${resource} ${text.join(', ')}`, undefined, resource);
  return names;
}

/** Somebody elsewhere creates, changes or deletes an object. */
export async function writeDirectly(resource: Resource, namespace: string, name = pick(namesIn(namespace))) {
  const { latest } = history;
  const { object } = history.at(resource, name);
  if (!object) await cluster.admin.create(make(resource, { namespace, name }));
  else if (chance(4)) await cluster.admin.delete(object);
  else await cluster.admin.patch(object, { metadata: marks() });
  await changesSince(latest, resource, namespace);
}

export async function writeThroughHub(caller: Caller, resource: Resource, namespace: string) {
  takeEvents();
  const name = pick(namesIn(namespace));
  const write = anyWrite(resource, namespace, name, judge.floor(caller, resource, name).version);
  const path = `${pathOfScope(write)}${write.query ? `?${write.query}` : ''}`;
  const [agent, encoding] = [anyAgent(), anyEncoding()];
  const headers = { ...write.headers, 'user-agent': agent };
  const { latest } = history;
  const { status } = await pick(caller.ports).request(path, {
    ...write,
    headers,
    accept: accept(encoding, !write.name && write.method === 'DELETE'),
  });
  const { metadata, dryRun } = write.body as any;
  const notes = [
    agent,
    encoding,
    !write.name && (metadata?.name ?? metadata?.generateName),
    write.expects && `if @${write.expects}`,
    dryRun && 'dry run',
  ];
  const asked = `${write.method} ${path.replace(/^.*?\/v1/, '')} (${notes.filter(Boolean).join(', ')})`;
  judge.log(`${caller.label} ${asked} -> ${status}`, whoIs(caller), resource);
  const changed = await changesSince(latest, resource, namespace);
  if (link.state === 'offline') {
    if (status === 409 && write.verb === 'create' && !write.name) judge.checkConflict(caller, { ...write, name });
    else if (status < 500 && !isRefusal(status))
      judge.breach('a write was answered offline', caller, write, `got ${status}`);
    return;
  }

  counts.add(`write ${status}`);
  // What a write to a collection allows the caller to know is only the objects that it names or changes.
  for (const one of new Set([name, ...changed])) judge.answered(caller, write.verb, { ...write, name: one }, status);
  const learn = judge.learn.bind(judge, caller, resource);
  if (status < 300) for (const one of changed) learn(one, 'content', (state) => state === history.at(resource, one));
  else if (status === 404) learn(name, 'absence', (state) => !state.object);
  else if (status === 409 && write.expects) learn(name, 'existence', (state) => state.version > write.expects!);
  else if (status === 409 && write.verb === 'create' && !write.subresource)
    learn(name, 'existence', (state) => state.object);
}
