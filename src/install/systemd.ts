import { execFile } from 'node:child_process';
import { promisify } from 'node:util';

export async function output(program: string, ...args: string[]): Promise<string> {
  return (await promisify(execFile)(program, args)).stdout;
}

export async function unitProperty(unit: string, name: string): Promise<string> {
  return (await output('systemctl', 'show', `--property=${name}`, '--value', unit)).trim();
}

/** Also while it starts, stops, or waits to be restarted. */
export async function isActive(unit: string): Promise<boolean> {
  return !['inactive', 'failed'].includes(await unitProperty(unit, 'ActiveState'));
}

/** 0 while the unit is not running. */
export async function mainPid(unit: string): Promise<number> {
  return Number(await unitProperty(unit, 'MainPID'));
}

export async function lastLogLines(unit: string): Promise<string> {
  return output('journalctl', `--unit=${unit}`, '--lines=10', '--output=cat', '--no-pager').catch(() => '');
}
