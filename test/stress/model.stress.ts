// Random callers, through cuts and restarts, with the real server as the oracle for two rules. Nobody gets what the server
// would refuse while it can be reached, or what it has refused since. Nobody gets an older state than it has seen.
import assert from 'node:assert/strict';
import { eventually } from '../support/index.ts';
import { Account, type Caller, nodeCaller, strangers } from './model/callers.ts';
import { resources } from './model/history.ts';
import { barRefusedWatches, closeWatch, isRefusal, perform, takeEvents } from './model/reading.ts';
import {
  anyAgent,
  anyRead,
  asWatch,
  beginRound,
  below,
  cachedAgents,
  chance,
  namesIn,
  perhapsOdd,
  pick,
  type Read,
  vary,
} from './model/requests.ts';
import { counts, history, hub, judge, link, namespaces } from './model/world.ts';
import { writeDirectly, writeThroughHub } from './model/writing.ts';
import { assertSound, report, size } from './scenario.ts';

const ROUNDS = Number(process.env.ROUNDS ?? size(60, 3));
/** How much a `kill -9` may lose. The docs say a second, given enough CPU, which the short version does not count on. */
const LOSS_MS = size(3000, Number.POSITIVE_INFINITY);

const accounts = ['ann', 'bob', 'cy'].map((name) => new Account(hub, namespaces, name));
for (const account of accounts) {
  await account.rotate();
  judge.log(`${account.name} ${await account.grant(true)}`, account.name);
}
const node = await nodeCaller(hub, namespaces);
const others = strangers(hub, accounts[0].callers[0]);
for (const resource of resources) {
  for (const namespace of namespaces) {
    for (const name of namesIn(namespace).slice(1)) await writeDirectly(resource, namespace, name);
  }
}

/** The reads that were answered online. They are asked again, since only that can meet a view. */
const asked: { caller: Caller; read: Read; unchanged: () => boolean }[] = [];
/** By principal and resource, the step of the last refusal. */
const refusedAt = new Map<string, number>();
/** The trace of the first read that was not answered offline, though its view was fresh. */
let uncovered: string | undefined;
let [startedAt, killedAt] = [0, 0];

const tokenOf = ({ callers }: Account) => (chance(4) ? pick(callers) : callers.at(-1)!);

async function readOnline(caller: Caller, read: Read) {
  const status = await perform(caller, read);
  const key = `${caller.principal} ${read.resource}`;
  if (isRefusal(status) && !read.subresource) refusedAt.set(key, judge.step);
  if (status !== 200 || read.oddity || read.unknown) return;
  const { step } = judge;
  const state = () =>
    [history.latestOf(read.resource), caller.account?.changes, refusedAt.get(key), killedAt > step].join();
  const then = state();
  const settled = performance.now() > (caller.account?.graceUntil ?? 0) || caller.account?.callers.at(-1) === caller;
  asked.push({ caller, read, unchanged: () => settled && state() === then });
}

/** Online the account then goes on as a program would: it asks what it has asked before, oddly or not. */
async function changeAccount(account: Account) {
  const change = pick(['rotate', 'rotate', 'grant', 'grant', 'grant', 'revoke', 'recreate'] as const);
  judge.log(`${account.name} ${await account[change]()}`, account.name);
  const earlier = asked.filter(({ caller }) => caller.account === account).slice(-10);
  if (link.state !== 'online' || earlier.length === 0) return;
  for (let times = below(8); times > 0; times--) await readOnline(tokenOf(account), perhapsOdd(pick(earlier).read, 2));
}

/** Several steps by one account on one resource, so that they bear on each other. */
async function episode() {
  const account = chance(4) ? undefined : pick(accounts);
  if (account?.isLimited && chance(2)) judge.log(`${account.name} ${await account.grant(true)}`, account.name);
  const [resource, namespace] = [pick(resources), chance(5) ? namespaces[1] : namespaces[0]];
  for (let steps = 4 + below(10); steps > 0; steps--) {
    const caller = account ? tokenOf(account) : node;
    const earlier = asked.filter((it) => it.caller.account === account && it.read.resource === resource).slice(-6);
    const again = () => (earlier.length > 0 ? pick(earlier).read : anyRead({ resource, namespace }));
    const fresh = () => readOnline(caller, perhapsOdd(anyRead({ resource, namespace }), 8));
    const write = () => writeThroughHub(caller, resource, namespace);
    await pick([
      fresh,
      fresh,
      fresh,
      write,
      write,
      () => readOnline(caller, perhapsOdd(again(), 2)),
      () => readOnline(caller, perhapsOdd(vary(again(), namespaces), 3)),
      () => writeDirectly(resource, namespace),
      () => (account && chance(2) ? changeAccount(account) : chance(2) ? perform(pick(others), again()) : closeWatch()),
    ])();
  }
}

/** An old read again, whatever has become of its caller's rights, in a way that may make the hub's own request fail. */
async function provoke() {
  const { caller, read } = pick(asked);
  await readOnline(caller, perhapsOdd(pick([read, asWatch(read, 'any'), vary(read, namespaces)]), 1));
}

/** Mostly what was read not long ago: the same again, or changed, or by somebody else. */
async function readAgain() {
  const { caller, read, unchanged } = pick(asked.slice(pick([0, -80, -40, -10])));
  if (chance(8)) return perform(pick([...others, node, ...accounts.map(tokenOf)]), read);
  if (chance(2)) {
    const other = caller.account && chance(2) ? tokenOf(caller.account) : caller;
    return perform(other, perhapsOdd(vary(read, namespaces), 8));
  }
  const status = await perform(caller, { ...read, agent: anyAgent() });
  const isKept =
    cachedAgents.includes(read.agent) && read.verb !== 'watch' && read.from !== 'exact' && read.from !== 'seen';
  if (link.state === 'offline' && isKept && !read.subresource && unchanged()) {
    counts.add(status === 200 ? 'due and answered' : 'due and not answered');
    if (status !== 200) uncovered ??= judge.traceOf(caller, read);
  }
}

async function restart() {
  const isClean = !chance(3);
  const time = performance.now();
  await (isClean ? hub.stop() : hub.kill());
  await eventually(() => takeEvents() === 0);
  judge.log(isClean ? 'the hub restarts' : 'the hub is killed, and starts');
  if (!isClean) {
    judge.forgetSince(Math.max(startedAt, time - LOSS_MS));
    killedAt = judge.step;
  }
  startedAt = performance.now();
  await hub.start();
}

const isUp = async () => (await hub.client().request('/healthz')).status === 200;

async function outage() {
  // Some views are fresh, so that the outage shows what is covered.
  for (let times = 0; times < 12; times++) {
    const caller = chance(4) ? node : tokenOf(pick(accounts));
    const read = anyRead({ resource: pick(resources), namespace: namespaces[0] });
    await readOnline(caller, { ...read, agent: pick(cachedAgents) });
  }
  link.state = 'changing';
  if (chance(3)) {
    judge.log('the link is about to fail');
    hub.link.cutAfter(1 + below(3000));
    await readAgain();
  }
  hub.link[pick(['refuse', 'reset'] as const)]();
  judge.log('the link is cut');
  const cutAt = history.latest;
  // An answer that is already on its way may still be the server's.
  await eventually(async () => !(await isUp()));
  link.state = 'offline';
  const restartAt = below(200);
  for (let step = 0; step < 150; step++) {
    if (step === restartAt) await restart();
    const { caller, read } = pick(asked.slice(-50));
    if (chance(50)) await writeDirectly(read.resource, namespaces[0]);
    else if (chance(40)) await writeThroughHub(caller, read.resource, namespaces[0]);
    else if (chance(150)) await changeAccount(pick(accounts));
    else await readAgain();
  }
  await barRefusedWatches(cutAt);
  link.state = 'changing';
  await hub.link.restore();
  judge.log('the link is back');
  await eventually(async () => {
    await readAgain();
    return isUp();
  });
  link.state = 'online';
  judge.log('the hub is online');
}

try {
  for (let round = 0; round < ROUNDS; round++) {
    beginRound(round);
    for (let episodes = 0; episodes < 10; episodes++) {
      await episode();
      if (asked.length > 0) for (let times = 0; times < 2; times++) await provoke();
      if (chance(30)) await restart();
    }
    await outage();
  }
  takeEvents();
} finally {
  const seed = `SEED=${process.env.SEED ?? 1}`;
  report(
    seed,
    `${judge.step} steps: ${[...counts]
      .sort()
      .map(([what, count]) => `${count} ${what}`)
      .join(', ')}`,
  );
  if (uncovered) console.log(`\n${seed} the first fresh view that was not answered:\n${uncovered}`);
  for (const breach of judge.breaches.values()) console.log(`\n${seed} ${breach}`);
}
assert.deepEqual([...judge.breaches.keys()], []);
assertSound(hub);

// A hub that refused everything would break no rule.
const count = (what: string) => counts.get(what) ?? 0;
assert(count('offline answered') > count('offline failed') / 4, 'too few reads were answered offline');
assert(count('due and answered') > count('due and not answered'), 'too few unchanged views were answered offline');
for (const what of ['online answered', 'online refused', 'write 200', 'events']) assert(count(what) > 0, `no ${what}`);
