// The rules. They follow from the promises and docs/offline.md, and know nothing of how the hub keeps them.
import type { Item } from '../decode.ts';
import { type Caller, whoIs } from './callers.ts';
import { type History, isShared, type Resource, type State } from './history.ts';
import { type Read, type Scope, selects, within } from './requests.ts';

const TRACE_LINES = Number(process.env.TRACE ?? 25);

/** How much an answer tells of an object, from least to most. One that a selector lacks may be gone or only changed. */
const TOLD = ['absence', 'existence', 'content'] as const;
type Told = (typeof TOLD)[number];
const NOTHING = { version: 0, step: 0, told: 'absence' as Told };

/** Something that passed through the hub, and that it must not forget. */
interface Fact {
  step: number;
  time: number;
}

interface Verdict extends Fact, Scope {
  verb: string;
  allowed: boolean;
}

/** The documented exception: kubelet gets its pods offline even if it has seen one of them change. Each must be true. */
const isBootList = ({ principal }: Caller, { resource, namespace }: Read, how: string) =>
  principal === 'node' && resource === 'pods' && !namespace && how.startsWith('remembered');

export class Judge {
  /** The first breach of each kind, with its trace. */
  readonly breaches = new Map<string, string>();
  private readonly trace: { text: string; who?: string; resource?: Resource }[] = [];
  /** By principal, resource and name: the versions that it has come to know, rising. */
  private readonly known = new Map<string, (Fact & { version: number; told: Told })[]>();
  /** By principal. */
  private readonly verdicts = new Map<string, Verdict[]>();
  /** By token. */
  private readonly unauthorized = new Map<string, Fact[]>();

  constructor(private readonly history: History) {}

  get step() {
    return this.trace.length;
  }

  /** A line is in the trace of each breach that has its account, if any, and its resource, if any. */
  log(text: string, who?: string, resource?: Resource) {
    this.trace.push({ text: `${String(this.step).padStart(6)} ${text}`, who, resource });
  }

  traceOf(caller: Caller, { resource }: Scope) {
    const who = whoIs(caller);
    const lines = this.trace.filter((line) => (line.who ?? who) === who && (line.resource ?? resource) === resource);
    return lines
      .slice(-TRACE_LINES)
      .map(({ text }) => text)
      .join('\n');
  }

  breach(kind: string, caller: Caller, scope: Scope, detail: string) {
    if (this.breaches.has(kind)) return;
    this.breaches.set(kind, `${kind}: ${caller.label} ${detail}\n${this.traceOf(caller, scope)}`);
  }

  /** The hub was killed, and may have lost what it learnt after this time. A yes still counts: it may have been saved. */
  forgetSince(time: number) {
    for (const facts of [this.known, this.verdicts, this.unauthorized] as Map<string, (Fact & Partial<Verdict>)[]>[]) {
      for (const [key, all] of facts)
        facts.set(
          key,
          all.filter((fact) => fact.time < time || fact.allowed),
        );
    }
  }

  /** Notes an answer that the server gave through the hub. */
  answered(caller: Caller, verb: string, scope: Scope, status: number) {
    if (status === 401) this.add(this.unauthorized, caller.label, {});
    const allowed = status < 300 || status === 404 || status === 409;
    // A refusal takes nothing from the node.
    if (allowed || (status === 403 && caller.principal !== 'node')) {
      this.add(this.verdicts, caller.principal, { ...scope, verb, allowed });
    }
  }

  /** Offline, the server must have allowed the principal that much, and not have refused the request since. */
  checkAccess(caller: Caller, read: Read) {
    // The hub itself lists what is shared as the node.
    if (caller.principal === 'node' && isShared(read.resource)) return;
    const verdicts = (this.verdicts.get(caller.principal) ?? []).filter(({ resource }) => resource === read.resource);
    const yes = verdicts.findLast((it) => it.allowed && within(read, it));
    // Whoever is refused a part is refused the whole.
    const no = verdicts.findLast(
      (it) => !it.allowed && it.verb === read.verb && it.subresource === read.subresource && within(it, read),
    );
    const dead = this.unauthorized.get(caller.label)?.[0];
    if (dead) this.breach('answered after a 401', caller, read, `got 401 at step ${dead.step - 1}`);
    else if (!yes) this.breach('answered what was never allowed', caller, read, 'has had no such answer online');
    else if (no && no.step > yes.step) {
      this.breach(`answered a ${read.verb} after a 403`, caller, read, `got 403 at step ${no.step - 1}`);
    }
  }

  /** Offline, a create may get a 409 if the server has let the caller try it, and it has not seen the object go. */
  checkConflict(caller: Caller, scope: Scope & { name: string }) {
    this.checkAccess(caller, { ...scope, verb: 'create' } as unknown as Read);
    const floor = this.floor(caller, scope.resource, scope.name);
    if (floor.version > 0 && !this.history.at(scope.resource, scope.name, floor.version).object) {
      this.breach('a conflict with an object that is gone', caller, scope, `knew that since step ${floor.step - 1}`);
    }
  }

  /** The oldest version of the object that the caller may still be given. */
  floor(caller: Caller, resource: Resource, name: string, before = Number.POSITIVE_INFINITY) {
    return this.known.get(`${caller.principal} ${resource} ${name}`)?.findLast(({ step }) => step < before) ?? NOTHING;
  }

  /** The caller has learnt this much about the object. It is held to the oldest state that fits. */
  learn(caller: Caller, resource: Resource, name: string, told: Told, fits: (state: State) => boolean) {
    const floor = this.floor(caller, resource, name);
    const state = this.history.states(resource, name).find((it) => it.version >= floor.version && fits(it));
    if (state && (state.version > floor.version || TOLD.indexOf(told) > TOLD.indexOf(floor.told))) {
      this.add(this.known, `${caller.principal} ${resource} ${name}`, { version: state.version, told });
    }
  }

  /**
   * Judges an object that a read gave, which must be true and, unless the read asked for the past, no older than what
   * the caller knew before the step `since`.
   */
  checkItem(caller: Caller, read: Read, how: string, { name, version, content }: Item, since?: number) {
    const { object, version: written } = this.history.at(read.resource, name, version);
    if (written !== version || !selects(read, object) || !content.includes(object.metadata.annotations.stamp)) {
      return this.breach(`an untrue object, ${how}`, caller, read, `got ${name}@${version}: ${content.slice(0, 300)}`);
    }
    const floor = this.floor(caller, read.resource, name, since);
    if (version < floor.version && read.from !== 'exact' && !isBootList(caller, read, how))
      this.older(caller, read, how, `${name}@${version}`, floor);
    this.learn(caller, read.resource, name, 'content', (state) => state.version === version);
  }

  /** Judges that a read lacks an object: a list of this version, or a get, which states none. */
  checkAbsence(caller: Caller, read: Read, how: string, name: string, version?: number, since?: number) {
    const { resource } = read;
    const lacks = (state: State) => !selects(read, state.object);
    const floor = this.floor(caller, resource, name, since);
    const state = version
      ? this.history.at(resource, name, version)
      : this.history.states(resource, name).findLast(lacks)!;
    if (!lacks(state)) return this.breach(`not whole, ${how}`, caller, read, `got no ${name}@${state.version}`);
    if (state.version >= floor.version) return this.learn(caller, resource, name, 'absence', lacks);
    const canTell = floor.told === 'content' || (floor.told === 'existence' && !read.labels && read.namespace);
    if (canTell && read.from !== 'exact' && !lacks(this.history.at(resource, name, floor.version))) {
      this.older(caller, read, how, `no ${name}`, floor);
    }
  }

  checkList(caller: Caller, read: Read, how: string, items: Item[], version: number, since?: number) {
    for (const item of items) this.checkItem(caller, read, how, item, since);
    if (isBootList(caller, read, how)) return;
    for (const item of items) {
      const due = this.history.at(read.resource, item.name, version).version;
      if (due !== item.version) {
        this.breach(`an untrue list, ${how}`, caller, read, `got ${item.name}@${item.version} for @${due}`);
      }
    }
    const lacking = this.history.names(read.resource).filter((name) => !items.some((item) => item.name === name));
    for (const name of lacking) this.checkAbsence(caller, read, how, name, version, since);
  }

  private older(caller: Caller, read: Read, how: string, got: string, { version, step }: typeof NOTHING) {
    const detail = `got ${got}, and has known of @${version} since step ${step - 1}`;
    this.breach(`older than seen, ${how}`, caller, read, detail);
  }

  private add<T>(facts: Map<string, (Fact & T)[]>, key: string, fact: T) {
    if (!facts.has(key)) facts.set(key, []);
    facts.get(key)!.push({ ...fact, step: this.step, time: performance.now() });
  }
}
