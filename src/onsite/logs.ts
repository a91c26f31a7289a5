import { type FileHandle, open, stat } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';

const CHUNK_BYTES = 256 << 10;
const POLL_MS = 200;
const NEWLINE = 0x0a;
/** The runtime writes `TIME STREAM TAG TEXT`. The tag P marks a piece of a line that goes on in the next entry. */
const ENTRY = /([^ \n]+) [^ \n]+ (P?)[^ \n]*(?: ([^\n]*))?\n/g;

export interface LogOptions {
  /** Only this many of the last entries. */
  readonly tail?: number;
  /** Only from this time on, in milliseconds since 1970. */
  readonly since?: number;
  readonly timestamps?: boolean;
  /** With this, the log is followed for as long as it says that the container runs. */
  readonly isRunning?: () => Promise<boolean>;
}

/** What a container has printed, from the file that its runtime writes. */
export async function* readLog(path: string, options: LogOptions): AsyncGenerator<Buffer> {
  const format = formatter(options);
  const buffer = Buffer.allocUnsafe(CHUNK_BYTES);
  let file = await open(path);
  try {
    let position = options.tail === undefined ? 0 : await startOfLast(options.tail, file, buffer);
    for (let last = !options.isRunning; ;) {
      // Asked before the file is read to its end, so that nothing can be written to it afterwards.
      const rotated = options.isRunning && (await isReplaced(path, file));
      for (let read = -1; read !== 0; position += read) {
        read = (await file.read(buffer, 0, buffer.length, position)).bytesRead;
        if (read > 0) yield format(buffer.subarray(0, read));
      }
      if (rotated) {
        await file.close();
        [file, position] = [await open(path), 0];
      } else if (last) return;
      else {
        last = !(await options.isRunning?.());
        await sleep(POLL_MS);
      }
    }
  } finally {
    await file.close();
  }
}

/** kubelet renames a full log, and then has the runtime open a new one. */
async function isReplaced(path: string, file: FileHandle): Promise<boolean> {
  const named = await stat(path).catch(() => undefined);
  return named !== undefined && named.ino !== (await file.stat()).ino;
}

async function startOfLast(entries: number, file: FileHandle, buffer: Buffer): Promise<number> {
  let ends = 0;
  for (let end = (await file.stat()).size; end > 0; end -= buffer.length) {
    const start = Math.max(0, end - buffer.length);
    const { bytesRead } = await file.read(buffer, 0, end - start, start);
    for (let i = bytesRead - 1; i >= 0; i--) if (buffer[i] === NEWLINE && ends++ === entries) return start + i + 1;
  }
  return 0;
}

/** Takes the file in pieces of any size. In Latin-1 every byte passes unchanged. */
function formatter({ since, timestamps }: LogOptions): (chunk: Buffer) => Buffer {
  let unfinished = '';
  let midLine = false;
  return (chunk) => {
    const text = unfinished + chunk.toString('latin1');
    const end = text.lastIndexOf('\n') + 1;
    unfinished = text.slice(end);
    let output = '';
    for (const [, time = '', partial, line = ''] of text.slice(0, end).matchAll(ENTRY)) {
      if (since !== undefined && Date.parse(time) < since) continue;
      output += `${timestamps && !midLine ? `${time} ` : ''}${line}${partial ? '' : '\n'}`;
      midLine = Boolean(partial);
    }
    return Buffer.from(output, 'latin1');
  };
}
