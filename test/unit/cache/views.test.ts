import { randomBytes } from 'node:crypto';
import { copyFileSync, renameSync } from 'node:fs';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { idOf } from '../../../src/cache/views/view-key.ts';
import { Views } from '../../../src/cache/views/views.ts';
import { Store } from '../../../src/store/store.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';
import { WatchEvent } from '../../../src/wire/watch.ts';
import { eventually, tempDir } from '../../support/index.ts';

const type = { apiVersion: 'v1', kind: 'ConfigMap' };
const object = (name: string, resourceVersion: string, data = '') =>
  new RawObject('json', Buffer.from(JSON.stringify({ metadata: { name, resourceVersion }, data })), type);

async function open(directory = tempDir()) {
  const store = new Store({ directory }, SILENT, SYSTEM_CLOCK);
  const views = new Views(store, SILENT, SYSTEM_CLOCK, () => true);
  await views.open();
  const list = (owner: string, objects: RawObject[], name = '') => {
    const scope = {
      group: '',
      version: 'v1',
      resource: 'configmaps',
      namespace: '',
      name,
      labelSelector: '',
      fieldSelector: '',
    };
    const subject = {
      owner,
      user: owner,
      agent: 'kubelet',
      verb: 'list',
      scope,
      form: 'objects',
      encoding: 'json',
    } as const;
    const listing = views.listing(subject, views.sequence);
    objects.forEach(listing.add);
    listing.commit({ resourceVersion: '1', type });
    return views.index.get(idOf(subject))!;
  };
  return { store, views, list, directory, file: join(directory, 'cache.db') };
}

test("pods that read faster than the disk writes lose their own views, and none of the node's", async () => {
  const { store, list } = await open();
  const large = object('large', '1', randomBytes(750_000).toString('base64'));
  const pods = Array.from({ length: 40 }, (_, index) => list('pod', [large], `${index}`));
  const node = list('node', [large, large]);
  await eventually(() => store.flush());
  expect([pods.at(-1)?.head.behind, node.head.behind, store.problem]).toEqual([true, undefined, undefined]);
  expect(node.storedBytes).toBeGreaterThan(0);
  await store.close();
});

test('that a view fell behind while the disk refused writes is saved once it takes them', async () => {
  const { store, views, list, directory, file } = await open();
  const view = list('node', [object('a', '1')]);
  await eventually(() => store.flush());
  const sqlite = new DatabaseSync(file);
  sqlite.exec("CREATE TRIGGER refuse BEFORE UPDATE ON views BEGIN SELECT RAISE(ABORT, 'disk I/O error'); END");
  views.markStale(view);
  await eventually(() => expect(store.flush()).rejects.toThrow('disk I/O error'));
  sqlite.exec('DROP TRIGGER refuse');
  await eventually(() => store.problem === undefined);
  await eventually(() => store.flush());
  await store.close();

  const next = await open(directory);
  expect(next.views.index.get(view.id)?.head.behind).toBe(true);
  await next.store.close();
});

test('where an earlier copy of the file takes its place, no view goes on from that with a gap', async () => {
  const { store, views, list, file } = await open();
  const view = list('node', [object('a', '1')]);
  const copy = async (to: string) => {
    await eventually(() => store.flush());
    new DatabaseSync(file).exec('PRAGMA busy_timeout = 60000; PRAGMA wal_checkpoint(TRUNCATE)');
    copyFileSync(file, to);
  };
  await copy(`${file}.earlier`);
  views.extend(view.id, '1', [new WatchEvent('ADDED', object('b', '2'))]);
  await copy(`${file}.later`);
  renameSync(`${file}.earlier`, file);
  await eventually(() => views.index.get(view.id) === undefined);
  await store.close();
});
