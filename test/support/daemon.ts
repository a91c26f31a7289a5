import { type ChildProcess, execFile, spawn } from 'node:child_process';
import { closeSync, openSync, readFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { eventually, Hopeless } from './eventually.ts';
import { tempDir } from './scratch.ts';

export interface RunOptions {
  env?: Record<string, string | undefined>;
  cwd?: string;
  input?: string | Buffer;
  /** A command to put in front, which runs this one somewhere else. */
  enter?: string[];
}

/** Has the kernel kill the command when this process dies, however it dies. The pid is the command's own. */
const tied = (command: string[], enter: string[] = []) => ['--pdeathsig', 'KILL', ...enter, ...command];

/** Runs a command to its end, whatever its exit code. */
export function attempt(command: string[], { env, cwd, input, enter }: RunOptions = {}) {
  return new Promise<{ code: number | null; stdout: string; stderr: string }>((resolve) => {
    const options = { env: { ...process.env, ...env }, cwd, maxBuffer: 2 ** 30 };
    const child = execFile('setpriv', tied(command, enter), options, (_, stdout, stderr) =>
      resolve({ code: child.exitCode, stdout, stderr }),
    );
    child.stdin!.on('error', () => {}).end(input);
  });
}

/** Runs a command that must succeed, and returns its output. */
export async function run(command: string[], options?: RunOptions) {
  const { code, stdout, stderr } = await attempt(command, options);
  if (code !== 0) throw new Error(`${command.join(' ')} exited with ${code}\n${stderr}${stdout}`);
  return stdout;
}

export type Flags = Record<string, string | number | boolean | string[] | undefined>;

/** `{ a: 1, b: ['x', 'y'], c: undefined }` gives `--a=1 --b=x --b=y`. */
export function toArguments(flags: Flags) {
  return Object.entries(flags).flatMap(([name, value]) => [value ?? []].flat().map((one) => `--${name}=${one}`));
}

/** A background process with a log that spans its restarts. */
export class Daemon {
  readonly logFile: string;
  private child?: ChildProcess;
  /** The exit code of the latest start, or the signal that ended it. */
  exited: Promise<number | string | undefined> = Promise.resolve(undefined);

  constructor(
    public command: string[],
    private readonly options: RunOptions & { logFile?: string } = {},
  ) {
    this.logFile = options.logFile ?? join(tempDir('log'), basename(command[0]));
  }

  get pid() {
    return this.child!.pid!;
  }

  get running() {
    return this.child?.exitCode === null && this.child.signalCode === null;
  }

  start() {
    const log = openSync(this.logFile, 'a');
    const { env, cwd, enter } = this.options;
    const child = spawn('setpriv', tied(this.command, enter), {
      env: { ...process.env, ...env },
      cwd,
      stdio: ['ignore', log, log],
    });
    closeSync(log);
    this.child = child;
    this.exited = new Promise((resolve) => child.once('exit', (code, signal) => resolve(code ?? signal!)));
    return this;
  }

  /** Waits like `eventually`, but fails at once, with the end of the log, where the process exits. */
  until<T>(check: () => T | Promise<T>, interval?: number) {
    const whileRunning = () => {
      if (this.running) return check();
      throw new Hopeless(`${this.command.join(' ')} has exited:\n${this.logs().slice(-3000)}`);
    };
    return eventually(whileRunning, { timeout: 180_000, interval });
  }

  logs() {
    return readFileSync(this.logFile, 'utf8');
  }

  signal(signal: NodeJS.Signals) {
    this.child?.kill(signal);
  }

  stop(signal: NodeJS.Signals = 'SIGKILL') {
    this.signal(signal);
    return this.exited;
  }
}
