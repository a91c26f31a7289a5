const UNITS: Record<string, number> = { ns: 1e-6, us: 1e-3, µs: 1e-3, μs: 1e-3, ms: 1, s: 1e3, m: 6e4, h: 36e5 };
const TERM = /(\d+(?:\.\d*)?|\.\d+)(ns|[uµμ]s|ms|s|m|h)/gy;

/** A Go duration such as `1h30m`, `-5s` or `0`, in milliseconds; undefined where Go would refuse it. */
export function parseDuration(text: string): number | undefined {
  const terms = text.replace(/^[+-]/, '');
  if (terms === '0') return 0;
  if (terms === '' || terms.replace(TERM, '') !== '') return undefined;
  let total = 0;
  for (const [, amount, unit] of terms.matchAll(TERM)) total += Number(amount) * (UNITS[unit as string] as number);
  return text.startsWith('-') ? -total : total;
}
