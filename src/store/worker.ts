import { type MessagePort, parentPort, receiveMessageOnPort, workerData } from 'node:worker_threads';
import { SYSTEM_CLOCK } from '../base/clock.ts';
import { isDamage } from './database.ts';
import { Disk } from './disk.ts';
import type { Call, Priority, Reply, ViewLog } from './protocol.ts';

/** A long call reports this often that it moves, so that it is not taken for a hung disk. */
const PROGRESS_MS = 500;

const port = parentPort as MessagePort;
const queues: Record<Priority, Call[]> = { vital: [], other: [] };
let running: Priority = 'other';
let reportedAt = 0;

const disk = new Disk(workerData, {
  isWanted(): boolean {
    if (SYSTEM_CLOCK.now() - reportedAt > PROGRESS_MS) send('progress');
    receive();
    return running === 'other' && queues.vital.length > 0;
  },
  run(): void {
    if (running === 'other') for (const call of queues.vital.splice(0)) answer(call);
  },
});

port.on('message', (first: Call) => {
  queues[first[0]].push(first);
  for (let call = next(); call; call = next()) answer(call);
});

function next(): Call | undefined {
  receive();
  return queues.vital.shift() ?? queues.other.shift();
}

function receive(): void {
  for (let got = receiveMessageOnPort(port); got; got = receiveMessageOnPort(port)) {
    queues[(got.message as Call)[0]].push(got.message);
  }
}

/** Large buffers go back with the reply: the other thread collects garbage sooner. */
function answer([priority, name, ...args]: Call): void {
  let reply: Reply;
  const buffers = args.filter((arg) => arg instanceof ArrayBuffer);
  running = priority;
  try {
    const result: unknown = Reflect.apply(disk[name], disk, args);
    if (name === 'read') buffers.push((result as ViewLog).entries);
    reply = { priority, result };
  } catch (error) {
    reply = { priority, error: (error as Error).message, damage: isDamage(error) };
  }
  running = 'other';
  send(reply, buffers);
}

function send(reply: Reply, buffers: ArrayBuffer[] = []): void {
  reportedAt = SYSTEM_CLOCK.now();
  port.postMessage(reply, buffers);
}
