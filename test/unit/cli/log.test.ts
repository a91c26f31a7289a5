import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { createLog } from '../../../src/cli/log.ts';

beforeEach(() => void jest.useFakeTimers());
afterEach(() => void jest.useRealTimers());

function start(verbosity = 0) {
  const lines: string[] = [];
  return { lines, log: createLog(verbosity, (line) => lines.push(line)) };
}

test("a client's text stays inside one bounded field of one line", () => {
  const { log, lines } = start();
  log.warn({ agent: `a\n{"level":"error"}${'x'.repeat(5000)}`, error: new Error('why') }, 'odd');
  expect(lines[0]).toMatch(/^[^\n]{0,1200}\n$/);
  expect(JSON.parse(lines[0])).toMatchObject({ level: 'warn', msg: 'odd', error: 'why' });
});

test('a flood of one message is cut short and counted, and hides no other', () => {
  const { log, lines } = start();
  for (let i = 0; i < 1000; i++) log.warn({}, 'again');
  log.error({}, 'news');
  jest.advanceTimersByTime(60_000);
  log.warn({}, 'again');
  expect(lines.slice(20).map((line) => JSON.parse(line))).toMatchObject([
    { msg: 'news' },
    { about: 'again', lines: 980 },
    { msg: 'again' },
  ]);
});

test('debug lines need --v=4', () => {
  const logs = [start(3), start(4)];
  for (const { log } of logs) log.debug({}, 'detail');
  expect(logs.map(({ lines }) => lines.length)).toEqual([0, 1]);
});
