// Real kube-schedulers elect leaders with client-go's default times, through a silent link, a reboot and the return.
import assert from 'node:assert/strict';
import { accountOf, restoreLink } from '../api/cache/outage.ts';
import { eventually, sharedCluster, startHub, startScheduler } from '../support/index.ts';
import { assertSound, atMost, report } from './scenario.ts';

const cluster = sharedCluster();
const namespace = await cluster.namespace('leases');
const rules = [{ apiGroups: ['coordination.k8s.io'], resources: ['leases'], verbs: ['get', 'update', 'create'] }];
await cluster.grant(accountOf(namespace), rules, namespace);
const token = await cluster.token(namespace);
const handed = ['alone', 'contested', 'remote', 'pair'];
const hub = await startHub({ flags: { 'offline-leases': handed.map((name) => `${namespace}/${name}`) } });

const onNode = (lease: string) => startScheduler(hub.podClient({ token }).options, namespace, lease);
const inCloud = (lease: string) => startScheduler(cluster.client({ token }).options, namespace, lease);
const pathOf = (lease: string) => `/apis/coordination.k8s.io/v1/namespaces/${namespace}/leases/${lease}`;
const specOf = async (lease: string) => (await cluster.admin.get(pathOf(lease))).spec;
const metric = (name: string, lease: string, outcome?: string) =>
  hub.metric(`outpost_lease_${name}`, { lease: `${namespace}/${lease}`, ...(outcome && { outcome }) });
const secondsSince = (start: number) => (performance.now() - start) / 1000;

const leaders = await Promise.all([
  onNode('alone'),
  onNode('contested'),
  inCloud('remote'),
  onNode('pair'),
  onNode('default'),
]);
const [alone, contested, remote, first, byDefault] = leaders;
for (const leader of leaders) await leader.until(leader.hasLed);
const [rival, standby, second] = await Promise.all([inCloud('contested'), onNode('remote'), onNode('pair')]);
for (const it of [rival, standby, second]) await it.until(() => /attempting to acquire/i.test(it.logs()));
await eventually(async () => (await hub.admin('/v1/status')).json().leases.items.every((it: any) => it.candidates));
const before = await specOf('alone');

hub.link.blackHole();
const cut = performance.now();
const exit = byDefault.exited.then(() => secondsSince(cut));
await alone.until(async () => (await metric('offline_writes_total', 'alone', 'accepted')) > 0, 50);
atMost('from the cut to the first offline renewal', secondsSince(cut), 10, ' s');
report('a leader whose Lease is not handed over exits after', await exit, ' s');
await rival.until(rival.hasLed);
report('a rival in the cloud takes over after', secondsSince(cut), ' s');
await standby.until(async () => (await metric('offline_writes_total', 'remote', 'refused')) > 0);
assert(!standby.hasLed() && !second.hasLed(), 'a standby has taken the Lease of a live leader');
assert(first.running && contested.running, 'a leader on the node has exited');

// One application dies with the hub. The other leaders have to outlive the hub's restart.
await Promise.all([hub.kill(), first.stop()]);
await hub.start();
const restarted = performance.now();
await second.until(second.hasLed);
report('the standby on the node takes over from a dead leader after', secondsSince(restarted), ' s');
const successor = (await hub.podClient({ token }).get(pathOf('pair'))).spec.holderIdentity;
const winner = (await specOf('contested')).holderIdentity;
const conflicts = alone.conflicts();

await restoreLink(hub);
const back = performance.now();
await eventually(() => !contested.running);
report('the leader that lost to the rival exits after the return by', secondsSince(back), ' s');
const { holderIdentity, renewTime, leaseTransitions } = await specOf('alone');
assert.deepEqual([holderIdentity, leaseTransitions], [before.holderIdentity, 0]);
await alone.until(async () => (await specOf('alone')).renewTime > renewTime);
assert.equal(alone.conflicts(), conflicts);
assert.equal((await specOf('contested')).holderIdentity, winner);
assert.equal((await specOf('pair')).holderIdentity, successor);
assert([rival, remote, second, standby].every((it) => it.running) && !standby.hasLed());
assertSound(hub);
await hub.close();
