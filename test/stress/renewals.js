// Renews a lease through the hub and others directly, all at the same moment, in a thread that the busy main one cannot
// delay. A message collects the rounds, each with a time and an Audit-ID for each request.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { setPriority } from 'node:os';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';

// On Linux this is for one thread. Waiting for a processor here would count as the hub's delay.
if (!process.env.SHORT) setPriority(-15);

const rounds = [];
parentPort.on('message', () => parentPort.postMessage(rounds.splice(0)));

/** With a body, it is the lease, and the answer is the next one. */
function sender({ client: { url, ca, cert, key }, path, body }) {
  const protocol = ca ? https : http;
  const options = {
    method: body ? 'PUT' : 'GET',
    path,
    agent: new protocol.Agent({ keepAlive: true, ca, cert, key }),
  };
  return async () => {
    const id = randomUUID();
    const headers = { 'content-type': 'application/json', 'audit-id': id };
    const start = performance.now();
    const [response] = await once(protocol.request(url, { ...options, headers }).end(body), 'response');
    const answer = await text(response);
    if (response.statusCode !== 200) throw new Error(`${path} got ${answer}`);
    body &&= answer;
    return { id, ms: performance.now() - start };
  };
}

const senders = workerData.map(sender);
for (let count = 0; count < 100_000; count++) {
  rounds.push(await Promise.all(senders.map((send) => send())));
  await sleep(50);
}
