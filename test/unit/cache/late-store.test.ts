import { renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { Store } from '../../../src/cache/store/store.ts';
import { SILENT } from '../../../src/telemetry.ts';
import { tempDir } from '../../support/index.ts';

test('a store whose key arrives late tells the users of its tables, and keeps what they wrote meanwhile', async () => {
  const options = { directory: tempDir(), keyFile: join(tempDir(), 'key') };
  writeFileSync(options.keyFile, 'k'.repeat(32));
  const first = new Store(options, SILENT);
  await first.open();
  first.table('queue').set('a', 'old').set('b', 'old');
  first.table('other').set('c', 'old');
  await first.close();

  renameSync(options.keyFile, `${options.keyFile}.away`);
  const store = new Store(options, SILENT);
  await store.open();
  const queue = store.table('queue').set('b', 'new');
  const restored = new Promise((resolve) =>
    queue.onRestore((earlier) => resolve([earlier, queue, store.table('other')].map((it) => Object.fromEntries(it)))),
  );
  renameSync(`${options.keyFile}.away`, options.keyFile);
  expect(await restored).toEqual([{ a: 'old', b: 'old' }, { a: 'old', b: 'new' }, { c: 'old' }]);
  await store.close();
});
