import { parentPort, workerData } from 'node:worker_threads';
import { isDamage } from './database.ts';
import { Disk } from './disk.ts';
import type { Call, Reply, ViewLog } from './protocol.ts';

const disk = new Disk(workerData);

/** Calls are answered in order. Large buffers go back with the reply: the other thread collects garbage sooner. */
parentPort?.on('message', ([name, ...args]: Call) => {
  let reply: Reply;
  const buffers = args.filter((arg) => arg instanceof ArrayBuffer);
  try {
    const result: unknown = Reflect.apply(disk[name], disk, args);
    if (name === 'read') buffers.push((result as ViewLog).entries);
    reply = { result };
  } catch (error) {
    reply = { error: (error as Error).message, damage: isDamage(error) };
  }
  parentPort?.postMessage(reply, buffers);
});
