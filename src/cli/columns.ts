/** Without control characters, with which a pod's or a node's text could command the terminal. */
export function printable(text: string): string {
  return text.replace(/\p{C}/gu, '?');
}

/** Rows in columns, as kubectl prints them. */
export function columns(rows: readonly (readonly (string | number)[])[], gap = 3): string {
  const cells = rows.map((row) => row.map((cell) => printable(String(cell))));
  const widths: number[] = [];
  for (const row of cells) for (const [i, cell] of row.entries()) widths[i] = Math.max(widths[i] ?? 0, cell.length);
  const lines = cells.map((row) => row.map((cell, i) => cell.padEnd(widths[i] ?? 0)).join(' '.repeat(gap)));
  return lines.map((line) => `${line.trimEnd()}\n`).join('');
}

/** `512`, `3.4Ki`, `256Mi`. */
export function formatSize(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))}${['', 'Ki', 'Mi', 'Gi', 'Ti'][power]}`;
}

/** `45s`, `12m`, `5h`, `3d`. */
export function formatAge(seconds: number): string {
  const units = [
    ['d', 86_400],
    ['h', 3600],
    ['m', 60],
  ] as const;
  const [unit, length] = units.find(([, it]) => seconds >= 2 * it) ?? ['s', 1];
  return `${Math.max(0, Math.floor(seconds / length))}${unit}`;
}
