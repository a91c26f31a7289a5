import { randomBytes } from 'node:crypto';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { idOf } from '../../../src/cache/views/view-key.ts';
import { Views } from '../../../src/cache/views/views.ts';
import { Store } from '../../../src/store/store.ts';
import { eventually, tempDir, times } from '../../support/index.ts';

const large = Buffer.from(randomBytes(1000).toString('hex').repeat(500));

async function open() {
  const directory = tempDir();
  const store = new Store({ directory }, SILENT, SYSTEM_CLOCK);
  const views = new Views(store, SILENT, SYSTEM_CLOCK, () => true);
  await views.open();
  const list = (owner: string, name: string, body = large) => {
    const place = { group: '', version: 'v1', resource: 'configmaps', namespace: '', name };
    const scope = { ...place, labelSelector: '', fieldSelector: '' };
    const subject = { owner, user: owner, agent: 'kubelet', verb: 'get', scope, form: 'document' } as const;
    const listing = views.listing(subject, views.sequence);
    listing.addBody(body);
    listing.commit({ resourceVersion: '1' });
    return views.index.get(idOf(subject))!;
  };
  return { store, views, list, file: join(directory, 'cache.db') };
}

test("the node's read and its flush go ahead of the pods' reads that wait", async () => {
  const { store, views, list } = await open();
  const node = list('node', 'pods');
  const pods = [];
  for (let index = 0; index < 150; index++) {
    pods.push(list('pod', `${index}`));
    if (index % 10 === 9) await eventually(() => store.flush());
  }
  let loaded = 0;
  const loads = pods.map((view) => views.content(view).then((content) => content && loaded++));
  store.table('outbox').set('event', 'queued');
  const [content] = await Promise.all([views.content(node), store.flushVital()]);
  expect(content?.get('')?.bytes.equals(large)).toBe(true);
  expect(loaded).toBeLessThan(10);
  await Promise.all(loads);
  expect(loaded).toBe(150);
  await store.close();
});

test("a flush for the node leaves pods' writes for their own commit", async () => {
  const { store, list } = await open();
  const [pod, node] = ['pod', 'node'].map((owner) => list(owner, 'a', Buffer.from('small')));
  await store.flushVital();
  expect([node.storedBytes > 0, pod.storedBytes > 0]).toEqual([true, false]);
  await eventually(() => pod.storedBytes > 0);
  await store.close();
});

test('on a hung disk the check of the views ends, and costs none of them', async () => {
  const { store, views, list, file } = await open();
  const all = times(20, (index) => list('node', `${index}`, Buffer.from('small')));
  await eventually(() => store.flush());
  // The store's thread waits five seconds for this lock.
  const sqlite = new DatabaseSync(file);
  sqlite.exec('PRAGMA busy_timeout = 60000; BEGIN IMMEDIATE');
  views.save(all[0]);
  await expect(store.verify(all[0].id)).rejects.toThrow('the disk does not answer');
  for (const view of all) await views.verify(view);
  expect(all.filter(({ head, state }) => head.behind || state.name === 'unsaved')).toEqual([]);
  sqlite.exec('ROLLBACK');
  await eventually(() => store.flush());
  expect(await views.content(all[19])).toBeDefined();
  await store.close();
});
