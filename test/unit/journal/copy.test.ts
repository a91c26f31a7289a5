import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { Store } from '../../../src/store/store.ts';
import { tempDir } from '../../support/index.ts';

/** One run of the store. Resolves to the queued writes that it found. */
async function run(directory: string, change = (_: Map<string, string>): unknown => {}) {
  const store = new Store({ directory }, SILENT, SYSTEM_CLOCK);
  await store.open();
  const found = Object.fromEntries(store.table('outbox'));
  change(store.table('outbox'));
  await store.close();
  return found;
}

function ruin(directory: string, name: string) {
  for (const suffix of ['-wal', '-shm']) rmSync(join(directory, name + suffix), { force: true });
  writeFileSync(join(directory, name), 'junk'.repeat(1000));
}

test.each(['cache.db', 'cache.db.outbox'])(
  'queued writes outlive a ruined %s, and then the other file',
  async (name) => {
    const directory = tempDir();
    await run(directory, (outbox) => outbox.set('1', 'delivered').set('2', 'waiting'));
    await run(directory, (outbox) => outbox.delete('1'));
    ruin(directory, name);
    expect(await run(directory)).toEqual({ 2: 'waiting' });
    ruin(directory, name === 'cache.db' ? 'cache.db.outbox' : 'cache.db');
    expect(await run(directory)).toEqual({ 2: 'waiting' });
  },
);

test('a write that an earlier version delivered after a rollback does not come back', async () => {
  const directory = tempDir();
  await run(directory, (outbox) => outbox.set('1', 'delivered'));
  const files = ['cache.db.outbox', 'cache.db.outbox-wal'].map((name) => join(directory, name));
  const before = files.map((file) => readFileSync(file, { flag: 'a+' }));
  await run(directory, (outbox) => outbox.delete('1'));
  for (const [i, file] of files.entries()) writeFileSync(file, before[i]);
  expect(await run(directory)).toEqual({});
  ruin(directory, 'cache.db');
  expect(await run(directory)).toEqual({});
});
