import { setFlagsFromString } from 'node:v8';

const FLAGS = [
  // The young generation would grow from 2 MB to 32 MB under load.
  '--semi-space-growth-factor=1',
  // The old one would be left to reach several times its live size.
  '--optimize-for-size',
  // Optimising undici's WebAssembly parser takes 35 MB for a moment, and saves no CPU.
  '--liftoff-only',
];

/**
 * Keeps a daemon's heap small, however it was started. Call it once start-up has loaded its modules and threads:
 * under changed flags V8 rejects the compiled code that Node.js ships, and parses Node's own modules afresh.
 */
export function keepHeapSmall(): void {
  const apply = (): void => {
    for (const flag of FLAGS) setFlagsFromString(flag);
  };
  apply();
  // Setting up a thread's heap puts the growth factor back, for the whole process.
  process.on('worker', (worker) => worker.once('online', apply));
}
