import { join } from 'node:path';
import { PACKAGE_DIR } from '../install/program.ts';

/** `fail`: the node would not get through an outage. `warn`: it would, short of something. */
export type Finding =
  | { readonly check: string; readonly level: 'ok'; readonly message: string }
  | { readonly check: string; readonly level: 'warn' | 'fail'; readonly message: string; readonly fix: string };

export function ok(check: string, message: string): Finding {
  return { check, level: 'ok', message };
}

export function warn(check: string, message: string, fix: string): Finding {
  return { check, level: 'warn', message, fix };
}

export function fail(check: string, message: string, fix: string): Finding {
  return { check, level: 'fail', message, fix };
}

/** The problems, or `fine` where there are none. */
export function orOk(problems: Finding[], check: string, fine: string): Finding[] {
  return problems.length > 0 ? problems : [ok(check, fine)];
}

/** The path of a file in config/, so that a fix works from any directory. */
export function shipped(name: string): string {
  return join(PACKAGE_DIR, 'config', name);
}

/** `a, b, c and 4 more` */
export function someOf(names: readonly string[], most = 3): string {
  return names.slice(0, most).join(', ') + (names.length > most ? ` and ${names.length - most} more` : '');
}
