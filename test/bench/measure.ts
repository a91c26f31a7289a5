import { readdirSync, readFileSync } from 'node:fs';

/** CPU time that a process's live threads have used, user and system, in ms. */
export function cpuMs(pid = process.pid) {
  // `stat` counts in ticks of 10 ms, too coarse for a single request.
  const nanoseconds = readdirSync(`/proc/${pid}/task`).map((thread) =>
    Number.parseInt(readFileSync(`/proc/${pid}/task/${thread}/schedstat`, 'utf8'), 10),
  );
  return nanoseconds.reduce((sum, time) => sum + time) / 1e6;
}

function procField(pid: number, file: string, name: string) {
  return Number(readFileSync(`/proc/${pid}/${file}`, 'utf8').match(new RegExp(`^${name}:\\s+(\\d+)`, 'm'))![1]);
}

export const rssMb = (pid = process.pid) => procField(pid, 'status', 'VmRSS') / 1024;
export const peakRssMb = (pid = process.pid) => procField(pid, 'status', 'VmHWM') / 1024;
export const diskBytesWritten = (pid = process.pid) => procField(pid, 'io', 'write_bytes');

/** The wall time of some work, and the CPU time that a process spent meanwhile, in ms. */
export async function measure(work: () => unknown, pid = process.pid) {
  const cpu = cpuMs(pid);
  const start = performance.now();
  await work();
  return { wall: performance.now() - start, cpu: cpuMs(pid) - cpu };
}

/** `fraction` is from 0 to 1. */
export function percentile(samples: number[], fraction: number) {
  const sorted = samples.toSorted((a, b) => a - b);
  const at = (sorted.length - 1) * fraction;
  return sorted[Math.floor(at)] + (sorted[Math.ceil(at)] - sorted[Math.floor(at)]) * (at % 1);
}

export const median = (samples: number[]) => percentile(samples, 0.5);

export const figure = (value: number) => value.toLocaleString('en-US', { maximumSignificantDigits: 3 });

/** The median, then the least and the greatest: `12.3 ms (11.9 to 14)`. */
export function spread(samples: number[], unit: string) {
  return `${figure(median(samples))} ${unit} (${figure(percentile(samples, 0))} to ${figure(percentile(samples, 1))})`;
}

/** Prints rows in columns. The first row is the heading. */
export function table(rows: string[][]) {
  const width = (column: number) => Math.max(...rows.map((row) => row[column]?.length ?? 0));
  for (const row of rows)
    console.log(
      row
        .map((cell, column) => cell.padEnd(width(column)))
        .join('  ')
        .trimEnd(),
    );
}

/** Prints a figure against its target. A miss makes the benchmark exit with 1, after it has run to its end. */
export function target(what: string, value: number, goal: { atLeast: number } | { atMost: number }, unit = '') {
  const [met, wanted] =
    'atLeast' in goal
      ? [value >= goal.atLeast, `at least ${goal.atLeast}`]
      : [value <= goal.atMost, `at most ${goal.atMost}`];
  console.log(`${met ? 'met   ' : 'MISSED'}  ${what}: ${figure(value)}${unit} (target: ${wanted}${unit})`);
  if (!met) process.exitCode = 1;
}
