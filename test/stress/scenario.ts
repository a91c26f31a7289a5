import assert from 'node:assert/strict';
import { hash } from 'node:crypto';
import { readdirSync } from 'node:fs';
import { figure, rssMb, target } from '../bench/measure.ts';
import type { Hub } from '../support/index.ts';

/** The version for CI: small, and with no verdict on times or memory. */
export const short = Boolean(process.env.SHORT);

export const size = <T>(full: T, brief: T) => (short ? brief : full);

/** Random choices that follow from SEED and the name alone. */
export function dice(name: string) {
  let rolls = 0;
  const below = (bound: number) =>
    hash('sha256', `${process.env.SEED ?? 1} ${name} ${rolls++}`, 'buffer').readUInt32BE() % bound;
  return { below, pick: <T>(choices: readonly T[]) => choices[below(choices.length)] };
}

export function report(what: string, value: number | string, unit = '') {
  const text = typeof value === 'string' || Number.isInteger(value) ? value : figure(value);
  console.log(`        ${what}: ${text}${unit}`);
}

/** For a figure that depends on the machine. */
export function atMost(what: string, value: number, limit: number, unit = '') {
  if (short) report(what, value, unit);
  else target(what, value, { atMost: limit }, unit);
}

/** Does the work `count` times, so many at once. */
export async function repeat(count: number, atOnce: number, work: (index: number) => Promise<unknown>) {
  let next = 0;
  const worker = async () => {
    while (next < count) await work(next++);
  };
  await Promise.all(Array.from({ length: atOnce }, worker));
}

/** How often each outcome came. */
export class Outcomes extends Map<string | number, number> {
  add(outcome: string | number) {
    this.set(outcome, (this.get(outcome) ?? 0) + 1);
  }

  override toString() {
    return [...this].map(([outcome, count]) => `${count} x ${outcome}`).join(', ');
  }
}

export function footprint(hub: Hub) {
  const descriptors = readdirSync(`/proc/${hub.pid}/fd`).length;
  return { rss: rssMb(hub.pid), descriptors, lines: hub.logs().split('\n').length, at: performance.now() };
}

type Footprint = ReturnType<typeof footprint>;

/** `before` is taken once the same work has warmed the hub up. */
export function staysFlat(what: string, before: Footprint, after: Footprint) {
  const minutes = 1 + Math.floor((after.at - before.at) / 60_000);
  atMost(`${what}, growth of RSS from ${figure(before.rss)} MB`, after.rss - before.rss, 16, ' MB');
  atMost(`${what}, growth of descriptors from ${before.descriptors}`, after.descriptors - before.descriptors, 16);
  atMost(`${what}, log lines a minute`, (after.lines - before.lines) / minutes, 45);
}

/** The hub logs, and survives, faults of its own that no answer would show. */
export function assertSound(hub: Hub) {
  assert(hub.daemon.running, `the hub has died:\n${hub.logs().slice(-3000)}`);
  const faults = /^(?!\{|$)|failed unseen|a request failed|upkeep of the cache failed/;
  assert.deepEqual(
    hub
      .logs()
      .split('\n')
      .filter((line) => faults.test(line)),
    [],
  );
}
