import { createReadStream } from 'node:fs';
import { open } from 'node:fs/promises';
import { text } from 'node:stream/consumers';

const MAX_BYTES = 1 << 18;
const O_PATH = 0o10000000;

/** A pod decides how long its files are, its command line and environment among them. */
export function readStart(path: string): Promise<string> {
  return text(createReadStream(path, { end: MAX_BYTES - 1, highWaterMark: 1 << 14 }));
}

/** A pod may have put a link to a device or a pipe there. O_PATH finds the file without opening it. */
export async function readSmallFile(path: string): Promise<string> {
  const found = await open(path, O_PATH);
  try {
    const stats = await found.stat();
    return stats.isFile() && stats.size > 0 ? await readStart(`/proc/self/fd/${found.fd}`) : '';
  } finally {
    await found.close();
  }
}
