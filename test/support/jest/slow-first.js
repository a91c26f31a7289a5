import Sequencer from '@jest/test-sequencer';

const order = ['node', 'package', 'api', 'unit'];
const rank = (test) => order.indexOf(test.context.config.displayName.name);

/** Starts the real-node tests first, so that the others run while these wait. */
export default class SlowFirst extends Sequencer {
  sort(tests) {
    return super.sort(tests).sort((a, b) => rank(a) - rank(b));
  }
}
