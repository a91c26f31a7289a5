import { lstatSync, readlinkSync } from 'node:fs';
import { symlink } from 'node:fs/promises';
import type { Changes } from './changes.ts';
import { CURRENT_RELEASE } from './layout.ts';

const LINK = '/usr/local/bin/outpost';
const TARGET = `${CURRENT_RELEASE}/bin/outpost`;

/** Gives a technician the command on a node where nobody has unpacked it. The hub works without. */
export async function linkCommand(changes: Changes): Promise<void> {
  if (isLinked()) return;
  await changes
    .make(`link ${LINK} to ${TARGET}`, () => symlink(TARGET, LINK))
    .catch((error: NodeJS.ErrnoException) =>
      changes.say(`That failed (${error.code}), so run the command as ${TARGET}.`),
    );
}

export async function unlinkCommand(changes: Changes): Promise<void> {
  if (isLinked()) await changes.remove(LINK);
}

function isLinked(): boolean {
  return Boolean(lstatSync(LINK, { throwIfNoEntry: false })?.isSymbolicLink()) && readlinkSync(LINK) === TARGET;
}
