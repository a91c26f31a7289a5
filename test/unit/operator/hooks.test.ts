import { once } from 'node:events';
import { createServer } from 'node:http';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { stopPod } from '../../../src/install/hooks.ts';

/** Stops a pod whose containers all run, and returns what the runtime was asked, and what was said, in order. */
async function stop(spec: any, steps: string[] = []) {
  const names = [...(spec.initContainers ?? []), ...spec.containers].map(({ name }) => name);
  const running: any = names.map((name) => ({ id: name, name, pod: 'shop/db', sandbox: 'box' }));
  const seconds: Record<string, number> = {};
  const runtime = {
    async exec(id: string, command: string[]) {
      steps.push(`${id}: ${command}`);
      return 0;
    },
    async stopContainer(id: string, grace: number) {
      await new Promise(setImmediate);
      seconds[id] = grace;
      steps.push(`stop ${id}`);
    },
    stopSandbox: async (id: string) => void steps.push(`stop ${id}`),
  };
  await stopPod({ spec, status: { podIP: '127.0.0.1' } }, running, runtime, {
    say: (line) => void steps.push(line),
    clock: SYSTEM_CLOCK,
  });
  return { steps, seconds };
}

const hooked = (name: string, preStop: object) => ({ name, lifecycle: { preStop } });

test("sidecars' hooks start at once, and sidecars stop last, in reverse order", async () => {
  const initContainers = [{ name: 'first' }, hooked('second', { exec: { command: ['drain'] } })];
  const { steps } = await stop({ initContainers, containers: [hooked('app', { sleep: { seconds: 1 } })] });
  expect(steps).toEqual(['second: drain', 'stop app', 'stop second', 'stop first', 'stop box']);
});

test('a hook ends with the grace period, and its container still gets two seconds', async () => {
  const silent = createServer().listen(0, '127.0.0.1');
  await once(silent, 'listening');
  const { port } = silent.address() as any;
  const containers = [hooked('sleeps', { sleep: { seconds: 3600 } }), hooked('hangs', { httpGet: { port } })];
  const { steps, seconds } = await stop({ terminationGracePeriodSeconds: 1, containers });
  silent.close();
  expect(seconds).toEqual({ sleeps: 2, hangs: 2 });
  expect(steps).toContainEqual(expect.stringContaining('The preStop hook of shop/db (hangs) failed'));
});

test('with no grace period no hook runs', async () => {
  const containers = [hooked('app', { exec: { command: ['drain'] } })];
  expect((await stop({ terminationGracePeriodSeconds: 0, containers })).steps).toEqual(['stop app', 'stop box']);
});

test('an httpGet hook sends its headers, and follows a redirect on its own host only', async () => {
  const steps: string[] = [];
  const server = createServer(({ url, headers }, response) => {
    steps.push(`${url} ${headers['x-why']}`);
    response.writeHead(302, { location: url === '/drain' ? '/moved' : `http://localhost:${port}/elsewhere` }).end();
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as any;
  const httpGet = { port, path: 'drain', httpHeaders: [{ name: 'X-Why', value: 'restart' }] };
  await stop({ containers: [hooked('app', { httpGet })] }, steps);
  server.close();
  expect(steps).toEqual(['/drain restart', '/moved restart', 'stop app', 'stop box']);
});

test('an httpGet hook that begins its answer and never ends it is reported, and the pod stops', async () => {
  const server = createServer((_, response) => void response.write('draining')).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const containers = [hooked('app', { httpGet: { port: (server.address() as any).port } })];
  const { steps } = await stop({ terminationGracePeriodSeconds: 1, containers });
  server.close();
  expect(steps).toEqual([expect.stringContaining('(app) failed'), 'stop app', 'stop box']);
});
