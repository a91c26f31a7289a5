import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { rm, rmdir } from 'node:fs/promises';
import { dirname } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { syncDirectory, writeAtomically } from '../base/atomic-file.ts';
import type { Clock } from '../base/clock.ts';
import { UNIT_DIR } from './layout.ts';
import { output } from './systemd.ts';

export interface ChangeOptions {
  readonly dryRun: boolean;
  /** For each wait, in milliseconds. */
  readonly timeout: number;
  /** Stops the work before its next change. */
  readonly signal: AbortSignal;
  readonly clock: Clock;
  print(line: string): void;
}

export const ROLLING_BACK = 'Rolling back.';
const POLL_MS = 250;

/** Every change to the node goes through here, so a dry run shows them all and a failure can take them back. */
export class Changes {
  readonly dryRun: boolean;
  readonly clock: Clock;
  readonly #options: ChangeOptions;
  #undo: (() => Promise<unknown>)[] = [];

  constructor(options: ChangeOptions) {
    this.dryRun = options.dryRun;
    this.clock = options.clock;
    this.#options = options;
  }

  /** Makes all of the changes in `work` or, undoing them from the last to the first, none. */
  async allOrNothing(work: () => Promise<void>): Promise<void> {
    this.#undo = [];
    try {
      await work();
    } catch (error) {
      const why = this.#options.signal.aborted ? 'interrupted' : (error as Error).message;
      if (this.#undo.length === 0) throw new Error(why);
      this.say(ROLLING_BACK);
      const failures: string[] = [];
      for (const undo of this.#undo.reverse()) await undo().catch((failure: Error) => failures.push(failure.message));
      const outcome = failures.length > 0 ? `The rollback failed in part: ${failures.join('; ')}` : 'Rolled back.';
      throw new Error(`${why}. ${outcome}`);
    }
  }

  /** Call it before the change that it undoes, which may fail half way. */
  onRollback(undo: () => Promise<unknown>): void {
    if (!this.dryRun) this.#undo.push(undo);
  }

  say(line: string): void {
    this.#options.print(line);
  }

  async make(what: string, change: () => Promise<unknown>): Promise<void> {
    this.#options.signal.throwIfAborted();
    this.say(`${this.dryRun ? 'would ' : ''}${what}`);
    if (!this.dryRun) await change();
  }

  systemctl(...args: string[]): Promise<void> {
    return this.make(`run systemctl ${args.join(' ')}`, () => output('systemctl', ...args));
  }

  /** Gives a file this text, or removes it. Returns whether that was a change. A dry run prints `shown`. */
  async setFile(path: string, text: string | undefined, shown = text): Promise<boolean> {
    const before = readIfPresent(path);
    if (before === text) return false;
    this.onRollback(() => putFile(path, before));
    await this.make(`${text === undefined ? 'remove' : 'write'} ${path}`, () => putFile(path, text));
    if (this.dryRun && shown) this.say(shown.trimEnd().replace(/^/gm, '    | '));
    return true;
  }

  async remove(path: string): Promise<void> {
    if (existsSync(path)) await this.make(`remove ${path}`, () => removeDurably(path));
  }

  async removeIfEmpty(dir: string): Promise<void> {
    if (!existsSync(dir) || readdirSync(dir).length > 0) return;
    // A mount point or a link is the operator's.
    await this.make(`remove ${dir}`, () => rmdir(dir).catch(() => this.say(`${dir} is empty, and stays.`)));
  }

  waitUntil(what: string, holds: () => boolean | Promise<boolean>): Promise<void> {
    const { timeout, signal } = this.#options;
    return this.make(`wait until ${what}`, async () => {
      const deadline = this.clock.now() + timeout;
      while (!(await holds())) {
        if (this.clock.now() > deadline) throw new Error(`gave up after ${timeout / 1000} s waiting until ${what}`);
        await sleep(POLL_MS, undefined, { signal });
      }
    });
  }
}

export function readIfPresent(path: string): string | undefined {
  return existsSync(path) ? readFileSync(path, 'utf8') : undefined;
}

/** A power cut leaves the old file or the new one. systemd wants its units readable; the rest may hold secrets. */
export async function putFile(path: string, text: string | undefined): Promise<void> {
  if (text !== undefined) return writeAtomically(path, text, { mode: path.startsWith(UNIT_DIR) ? 0o644 : 0o600 });
  await removeDurably(path);
}

async function removeDurably(path: string): Promise<void> {
  await rm(path, { recursive: true, force: true });
  if (existsSync(dirname(path))) await syncDirectory(dirname(path));
}
