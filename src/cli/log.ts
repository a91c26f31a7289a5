import { SYSTEM_CLOCK } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';

const WINDOW_MS = 60_000;
const LINES_PER_MESSAGE = 20;
const MAX_MESSAGES = 200;
const MAX_TEXT_LENGTH = 1000;

/** klog's convention: from this `--v` up, everything is logged. */
export const DEBUG_VERBOSITY = 4;

/**
 * JSON lines on standard error. Clients can provoke some of them, so each message gets 20 lines a minute, and then
 * one that counts the rest.
 */
export function createLog(verbosity: number, write: (line: string) => void = writeToStderr()): Log {
  const counts = new Map<string, number>();

  const print = (level: string, fields: object, msg: string): void =>
    write(`${JSON.stringify({ level, time: new Date(SYSTEM_CLOCK.date()), msg, ...fields }, plainValue)}\n`);

  const endWindow = (): void => {
    for (const [about, count] of counts) {
      if (count > LINES_PER_MESSAGE)
        print('warn', { about, lines: count - LINES_PER_MESSAGE }, 'left out repeated lines');
    }
    counts.clear();
  };

  const bounded =
    (level: string): Log['info'] =>
    (fields, message): void => {
      if (counts.size === 0) setTimeout(endWindow, WINDOW_MS).unref();
      const about = counts.has(message) || counts.size < MAX_MESSAGES ? message : 'other';
      const count = (counts.get(about) ?? 0) + 1;
      counts.set(about, count);
      if (count <= LINES_PER_MESSAGE) print(level, fields, message);
    };

  return {
    debug(fields, message): void {
      if (verbosity >= DEBUG_VERBOSITY) print('debug', fields, message);
    },
    info: bounded('info'),
    warn: bounded('warn'),
    error: bounded('error'),
  };
}

function plainValue(_key: string, value: unknown): unknown {
  const plain = value instanceof Error ? value.message : value;
  return typeof plain === 'string' ? plain.slice(0, MAX_TEXT_LENGTH) : plain;
}

/** A log that is full or has gone must not end the process. */
function writeToStderr(): (line: string) => void {
  const { stderr } = process;
  stderr.on('error', () => {});
  return (line): void => {
    if (stderr.writableLength < 1 << 20) stderr.write(line);
  };
}
