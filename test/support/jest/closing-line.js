import { writeSync } from 'node:fs';

/** Ends the output with `N passed, N failed`. A file that cannot run counts as one failure. */
export default class ClosingLine {
  onRunComplete(_, { numPassedTests, numFailedTests, numRuntimeErrorTestSuites }) {
    const line = `${numPassedTests} passed, ${numFailedTests + numRuntimeErrorTestSuites} failed`;
    // On its way out jest silences process.stdout.
    process.once('exit', () => writeSync(1, `${line}\n`));
  }
}
