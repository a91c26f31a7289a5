import { dump, load } from 'js-yaml';
import { SettingError } from '../base/setting-error.ts';

/** The text of a settings file with these keys set. Every other line, and so every comment, stays as it is. */
export function withSettings(text: string, values: Readonly<Record<string, unknown>>): string {
  if (Object.keys(values).length === 0) return text;
  let edited = text
    .replace(/^\uFEFF/, '')
    .replaceAll('\r\n', '\n')
    .replace(/\n?$/, '\n');
  for (const [key, value] of Object.entries(values)) {
    const lines = dump({ [key]: value }, { flowLevel: 1, lineWidth: -1 });
    const present = new RegExp(
      `^["']?${key.replaceAll('-', '[-_]?')}["']? *:.*\\n(?:(?:[ #].*\\n|\\n)*(?: +[^ #\\n]|- ).*\\n)*`,
      'im',
    );
    const example = new RegExp(`^# ${key}:.*\\n`, 'm');
    const place = [present, example].find((pattern) => pattern.test(edited)) ?? /$/;
    edited = edited.replace(place, () => lines);
  }
  try {
    load(edited);
  } catch {
    throw new SettingError(`cannot add to a settings file in this form: set ${Object.keys(values).join(', ')} in it`);
  }
  return edited;
}

/** The lines that set something, for a terminal. */
export function summaryOf(text: string): string {
  return text.replace(/^\s*(#.*)?(\n|$)/gm, '').replace(/\b([a-z0-9]{6})\.[a-z0-9]{16}\b/g, '$1.(hidden)');
}
