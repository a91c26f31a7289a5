import Sequencer from '@jest/test-sequencer';

const order = ['node', 'package', 'api', 'unit'];
// With no timings from an earlier run, Jest goes by a file's size, which says little about this one.
const longWait = 'test/node/site.test.ts';
const rank = (test) => (test.path.endsWith(longWait) ? -1 : order.indexOf(test.context.config.displayName.name));

/** Starts the real-node tests first, so that the others run while these wait. */
export default class SlowFirst extends Sequencer {
  sort(tests) {
    return super.sort(tests).sort((a, b) => rank(a) - rank(b));
  }
}
