// Renews a lease through each client in turn, in a thread that the busy main one cannot delay. A message collects the times.
import { once } from 'node:events';
import http from 'node:http';
import https from 'node:https';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';

const { clients, path } = workerData;
const headers = { 'content-type': 'application/json' };
let body = JSON.stringify(workerData.lease);
const rounds = [];
parentPort.on('message', () => parentPort.postMessage(rounds.splice(0)));

async function renew({ url, ca, cert, key }) {
  const start = performance.now();
  const request = (ca ? https : http).request(url, { method: 'PUT', path, headers, ca, cert, key });
  const [response] = await once(request.end(body), 'response');
  body = await text(response);
  if (response.statusCode !== 200) throw new Error(`a lease renewal got ${body}`);
  return performance.now() - start;
}

for (let count = 0; count < 100_000; count++) {
  const times = [];
  for (const client of clients) times.push(await sleep(50).then(() => renew(client)));
  rounds.push(times);
}
