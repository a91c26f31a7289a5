import { isIP } from 'node:net';
import { resolve } from 'node:path';
import { SettingError } from '../../base/setting-error.ts';
import { parseDuration } from '../../kube/duration.ts';

/** `file:line` of a value in the settings file, by its keys and indexes below the setting. */
export type Place = (...path: (string | number)[]) => string;

/** One row of a settings table. Its key there, in kebab case, is the flag and the key in the settings file. */
export interface Setting<T> {
  readonly help: string;
  /** The value's name in the help. */
  readonly placeholder: string;
  /** The default, as a user would write it. */
  readonly fallback?: string;
  /** It holds several values, so a repeat adds to it and the file may give a list. */
  readonly many?: boolean;
  /** Why it has no effect. The hub logs that when it is set. */
  readonly ignored?: string;
  /** Gets no texts when it is unset. Paths are relative to `dir`. Throws a `SettingError` that omits its name. */
  parse(texts: readonly string[], dir: string): T;
  /** Makes it a setting of the file alone. Throws a `SettingError` that starts with a place. */
  read?(value: unknown, place: Place): T;
}

export type SettingsTable = Readonly<Record<string, Setting<unknown>>>;
export type Values<T extends SettingsTable> = { readonly [K in keyof T]: ReturnType<T[K]['parse']> };

/** Without a default, the value is undefined until somebody sets it. */
export interface Kind<T> {
  (help: string): Setting<T | undefined>;
  (help: string, fallback: string | number | boolean): Setting<T>;
}

/** A kind of single value. `parse` returns undefined for a text that is not `expected`. */
export function kind<T>(
  placeholder: string,
  expected: string,
  parse: (text: string, dir: string) => T | undefined,
): Kind<T> {
  return ((help: string, given?: string | number | boolean): Setting<T | undefined> => {
    const fallback = given?.toString();
    return {
      help,
      placeholder,
      fallback,
      parse(texts, dir): T | undefined {
        // Scripts pass `--flag=$UNSET`, which Go programs take for the default.
        const text = texts.at(-1) || fallback;
        if (text === undefined) return undefined;
        const value = parse(text, dir);
        if (value === undefined) throw new SettingError(`${JSON.stringify(text)} is not ${expected}`);
        return value;
      },
    };
  }) as Kind<T>;
}

export const SWITCH = 'true|false';

export const toggle = kind(SWITCH, 'true or false', (text) =>
  /^(1|t|true|yes|on)$/i.test(text) ? true : /^(0|f|false|no|off)$/i.test(text) ? false : undefined,
);

export const text = kind('text', 'text', (value) => value);

/** Made absolute: from the working directory for a flag, from the file's own directory in the settings file. */
export const path = kind('path', 'a path', (value, dir) => resolve(dir, value));

export const address = kind('ip', 'an IP address', (value) => (isIP(value) ? value : undefined));

export function integer(min: number, max?: number): Kind<number> {
  const range = max === undefined ? `of ${min} or more` : `from ${min} to ${max}`;
  return kind('number', `a whole number ${range}`, (value) =>
    /^-?\d{1,15}$/.test(value) && +value >= min && +value <= (max ?? +value) ? +value : undefined,
  );
}

export const port = integer(1, 65535);

/** In milliseconds. */
export const duration = kind('duration', 'a duration such as 10s or 1h30m', (value) =>
  value.startsWith('-') ? undefined : parseDuration(value),
);

/** In bytes, from Kubernetes' spellings: `512Mi`, `2G`, `1048576`. */
export const size = kind('size', 'a size such as 512Mi or 2G', (value) => {
  const [, amount, unit, binary] = /^(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?$/i.exec(value) ?? [];
  const power = unit ? 'kmgt'.indexOf(unit.toLowerCase()) + 1 : 0;
  return amount ? Math.round(Number(amount) * (binary ? 1024 : 1000) ** power) : undefined;
});

export function choice<const T extends string>(...choices: T[]): Kind<T> {
  return kind(choices.join('|'), `one of ${choices.join(', ')}`, (value) =>
    choices.find((known) => known.toLowerCase() === value.toLowerCase()),
  );
}

/** `a,b`, repeats, or a list in the file. Any of them replaces the default, and `--flag=` empties it. */
export function listOf<T>(item: Kind<T>, help: string, fallback?: string): Setting<T[]> {
  const one = item(help);
  return {
    help,
    placeholder: `${one.placeholder},...`,
    fallback,
    many: true,
    parse: (texts, dir) =>
      (texts.length > 0 ? texts : [fallback ?? ''])
        .flatMap((joined) => joined.split(','))
        .map((value) => one.parse([value.trim()], dir))
        .filter((value) => value !== undefined),
  };
}

export function list(help: string, fallback?: string): Setting<string[]> {
  return listOf(text, help, fallback);
}

/** Mappings and lists, which only the settings file can hold. */
export function structured<T>(help: string, unset: T, read: (value: unknown, place: Place) => T): Setting<T> {
  return { help, placeholder: 'settings file only', parse: () => unset, read };
}

/** A flag of Yurthub's that has nothing to do here. `like` is `toggle` for one that may come without a value. */
export function ignored(why: string, like: Kind<unknown> = text): Setting<unknown> {
  return { ...like(`Ignored: ${why}.`), ignored: why };
}

export function flagOf(key: string): string {
  return key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
}
