import { renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { Views } from '../../../src/cache/views/views.ts';
import { Store } from '../../../src/store/store.ts';
import { eventually, tempDir } from '../../support/index.ts';

test('a store whose key arrives late tells the users of its tables, and keeps what they wrote meanwhile', async () => {
  const options = { directory: tempDir(), keyFile: join(tempDir(), 'key') };
  writeFileSync(options.keyFile, 'k'.repeat(32));
  const first = new Store(options, SILENT, SYSTEM_CLOCK);
  await first.open();
  first.table('queue').set('a', 'old').set('b', 'old');
  first.table('other').set('c', 'old');
  await first.close();

  renameSync(options.keyFile, `${options.keyFile}.away`);
  const store = new Store(options, SILENT, SYSTEM_CLOCK);
  await store.open();
  const queue = store.table('queue').set('b', 'new');
  const restored = new Promise((resolve) =>
    queue.onRestore((earlier) => resolve([earlier, queue, store.table('other')].map((it) => Object.fromEntries(it)))),
  );
  renameSync(`${options.keyFile}.away`, options.keyFile);
  expect(await restored).toEqual([{ a: 'old', b: 'old' }, { a: 'old', b: 'new' }, { c: 'old' }]);
  await store.close();
});

test.each([
  ['all views come back if the server was not heard meanwhile', [], ['node/old', 'pod/old']],
  ["the node's come back as older than those of this run, and a pod's not at all", ['new'], ['node/old', 'node/new']],
])('after a late opening, %s', async (_, meanwhile, expected) => {
  const options = { directory: tempDir(), keyFile: join(tempDir(), 'key') };
  const open = async () => {
    const store = new Store(options, SILENT, SYSTEM_CLOCK);
    const views = new Views(store, SILENT, SYSTEM_CLOCK, () => true);
    await views.open();
    const read = (owner: string, name: string) => {
      const place = { group: '', version: 'v1', resource: 'configmaps', namespace: '', name };
      const scope = { ...place, labelSelector: '', fieldSelector: '' };
      const subject = { owner, user: owner, agent: 'kubelet', verb: 'get', scope, form: 'document' } as const;
      views.listing(subject, views.sequence).commit({ resourceVersion: '' });
    };
    return { store, views, read };
  };
  writeFileSync(options.keyFile, 'k'.repeat(32));
  const first = await open();
  for (const owner of ['node', 'node', 'pod']) first.read(owner, 'old');
  await first.store.close();

  renameSync(options.keyFile, `${options.keyFile}.away`);
  const { store, views, read } = await open();
  for (const name of meanwhile) read('node', name);
  renameSync(`${options.keyFile}.away`, options.keyFile);
  await eventually(() => store.problem === undefined);
  const heads = views.index.all().map(({ head }) => head);
  heads.sort((a, b) => a.sequence - b.sequence);
  expect(heads.map(({ subject }) => `${subject.owner}/${subject.scope.name}`)).toEqual(expected);
  await store.close();
});
