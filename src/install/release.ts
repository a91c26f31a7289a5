import { existsSync, readdirSync, readlinkSync } from 'node:fs';
import { rm, symlink } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { renameDurably } from '../base/atomic-file.ts';
import type { Changes } from './changes.ts';
import { CURRENT_RELEASE, PROGRAM_DIR } from './layout.ts';
import { copyProgram, releaseName } from './program.ts';
import { output } from './systemd.ts';

/**
 * The unit runs a copy of the program. So npm can replace the package, or a home directory can go, under a running hub,
 * and a failed upgrade has the release before it to go back to. Returns whether the unit's program changes.
 */
export async function placeRelease(changes: Changes): Promise<boolean> {
  const name = releaseName();
  const dir = join(PROGRAM_DIR, name);
  if (!existsSync(dir)) {
    const draft = `${dir}.new`;
    const clear = (path: string): Promise<void> => rm(path, { recursive: true, force: true });
    changes.onRollback(() => Promise.all([clear(draft), clear(dir)]));
    await changes.make(`copy the program to ${dir}`, async () => {
      await clear(draft);
      // The distribution's Node.js gets security updates, and may need libraries of its own version.
      await copyProgram(draft, process.execPath.startsWith('/usr/bin/') ? 'link' : 'copy');
      await output('sync', '--file-system', draft);
      await renameDurably(draft, dir);
    });
  }
  const before = existsSync(CURRENT_RELEASE) ? readlinkSync(CURRENT_RELEASE) : undefined;
  if (before === name) return false;
  changes.onRollback(() => (before ? pointAt(before) : rm(CURRENT_RELEASE, { force: true })));
  await changes.make(`point ${CURRENT_RELEASE} at ${name}`, () => pointAt(name));
  return true;
}

export async function removeOldReleases(changes: Changes): Promise<void> {
  const kept = [releaseName(), basename(CURRENT_RELEASE)];
  const entries = existsSync(PROGRAM_DIR) ? readdirSync(PROGRAM_DIR) : [];
  for (const entry of entries.filter((name) => !kept.includes(name))) await changes.remove(join(PROGRAM_DIR, entry));
}

async function pointAt(name: string): Promise<void> {
  const draft = `${CURRENT_RELEASE}.new`;
  await rm(draft, { force: true });
  await symlink(name, draft);
  await renameDurably(draft, CURRENT_RELEASE);
}
