import { appendFileSync, writeSync } from 'node:fs';

const tally = process.env.OUTPOST_TEST_TALLY;

/**
 * Ends the output with `N passed, N failed`. A file that cannot run counts as one failure. Where OUTPOST_TEST_TALLY names
 * a file the line goes there instead, for .ci/run to add up.
 */
export default class ClosingLine {
  onRunComplete(_, { numPassedTests, numFailedTests, numRuntimeErrorTestSuites }) {
    const line = `${numPassedTests} passed, ${numFailedTests + numRuntimeErrorTestSuites} failed`;
    if (tally) appendFileSync(tally, `${line}\n`);
    // On its way out jest silences process.stdout.
    else process.once('exit', () => writeSync(1, `${line}\n`));
  }
}
