import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { chmodSync, existsSync, mkdirSync, readdirSync, realpathSync } from 'node:fs';
import { createServer } from 'node:net';
import { SettingError } from '../base/setting-error.ts';
import type { Log } from '../base/telemetry.ts';

/** Faults of the disk, which the hub works through. Any other is a fault of the setting. */
const DISK_FAULTS = ['EROFS', 'ENOSPC', 'EDQUOT', 'EIO'];
const OWN_ENTRIES = ['pki', 'cache', 'doctor.sock', 'lost+found'];

/** Makes the directory, private, and holds it until the process ends. */
export async function claimRootDir(dir: string, log: Log): Promise<void> {
  try {
    mkdirSync(dir, { recursive: true, mode: 0o700 });
    // A directory such as /data has other users, who must not be shut out. What the hub puts there is private anyway.
    if (readdirSync(dir).every((name) => OWN_ENTRIES.includes(name))) chmodSync(dir, 0o700);
  } catch (error) {
    const { code = '', message } = error as NodeJS.ErrnoException;
    if (!DISK_FAULTS.includes(code)) throw new SettingError(`--root-dir: ${message}`);
    log.error({ dir, error }, 'cannot write to the root directory');
  }
  // An abstract socket needs no disk, and the kernel frees it however the process ends.
  const id = createHash('sha256').update(existsSync(dir) ? realpathSync(dir) : dir);
  const lock = createServer((socket) => socket.destroy()).listen(`\0outpost/${id.digest('hex')}`);
  await once(lock.unref(), 'listening').catch((error: NodeJS.ErrnoException) => {
    throw error.code === 'EADDRINUSE' ? new Error(`another hub is already running on --root-dir ${dir}`) : error;
  });
}
