import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { binary, eventually, type Rig, startRig } from '../support/node/index.ts';

const pod = { metadata: { namespace: 'default', name: 'target' } };
const MEGABYTES = 'head -c 8000000 /dev/zero | tr "\\0" x';
let rig: Rig;
let asPod: string;
let asNode: string;

beforeAll(async () => {
  rig = await startRig();
  await rig.startHub({ 'trusted-executables': 'kubelet,kubectl' });
  await rig.startKubelet();
  const script =
    'mkdir /tmp/www; echo forwarded > /tmp/www/index.html; busybox httpd -p 8080 -h /tmp/www; echo started; while read -r line; do echo "heard $line"; done';
  const target = await rig.cluster.admin.create(
    rig.pod(pod.metadata, { script, container: { stdin: true }, volumes: { tmp: { emptyDir: {} } } }),
  );
  const resources = ['pods', 'pods/exec', 'pods/attach', 'pods/portforward', 'pods/log'];
  await rig.cluster.grant('system:serviceaccount:default:operator', [
    { resources, verbs: ['get', 'list', 'watch', 'create'] },
  ]);
  const kubectl = `${await binary('kubectl')} --kubeconfig=/dev/null --cache-dir=/run/kubectl`;
  const token = await rig.cluster.token('default', 'operator');
  asPod = `${kubectl} --server=https://169.254.2.1:10268 --certificate-authority=/var/lib/outpost/pki/ca.crt --token=${token}`;
  asNode = `${kubectl} --server=http://127.0.0.1:10261`;
  await rig.podReady(target);
});
afterAll(() => rig?.stop());

describe.each([
  ['SPDY', false, 18081],
  ['WebSocket', true, 18082],
])('over %s', (protocol, webSockets, port) => {
  const mode = `env KUBECTL_REMOTE_COMMAND_WEBSOCKETS=${webSockets} KUBECTL_PORT_FORWARD_WEBSOCKETS=${webSockets}`;
  // kubectl falls back to SPDY, which it asks for with a POST, without a word.
  const expectProtocol = (log: string) => expect(/verb="POST"|falling back|fallback/i.test(log)).toBe(!webSockets);

  test('exec carries input, both outputs and the exit code', async () => {
    const script = `echo in | ${mode} ${asPod} -v=6 exec -i target -- sh -c 'cat; echo oops >&2; exit 7'`;
    const { code, stdout, stderr } = await rig.attempt(['sh', '-c', script]);
    expect([code, stdout]).toEqual([7, 'in\n']);
    expect(stderr).toContain('oops\n');
    expectProtocol(stderr);
  });

  test('exec carries megabytes each way to the last byte', async () => {
    expect((await rig.sh(`${MEGABYTES} | ${mode} ${asPod} exec -i target -- wc -c`)).trim()).toBe('8000000');
    expect((await rig.sh(`${mode} ${asPod} exec target -- sh -c '${MEGABYTES}' | wc -c`)).trim()).toBe('8000000');
  });

  test('attach reaches the running process', async () => {
    const attached = rig.spawn(
      ['sh', '-c', `while sleep 0.3; do echo ${protocol}; done | ${mode} ${asPod} -v=6 attach -i target`],
      `attach-${protocol}`,
    );
    await eventually(() => expect(attached.logs()).toContain(`heard ${protocol}`));
    expectProtocol(attached.logs());
    await attached.stop();
  });

  test('port-forward carries one connection after another', async () => {
    const forward = rig.spawn(
      ['sh', '-c', `exec ${mode} ${asPod} -v=6 port-forward target ${port}:8080`],
      `forward-${protocol}`,
    );
    const get = () => rig.run(['curl', '-sf', `http://127.0.0.1:${port}/`]);
    expect([await forward.until(get), await get()]).toEqual(['forwarded\n', 'forwarded\n']);
    expectProtocol(forward.logs());
    await forward.stop();
  });

  test("the server's refusal reaches kubectl", async () => {
    const { stderr } = await rig.attempt(['sh', '-c', `${mode} ${asNode} exec target -- true`]);
    expect(stderr).toMatch(/User "system:node:edge-1" cannot (create|get) resource "pods\/exec"/);
  });
});

test('a followed log arrives as it is written', async () => {
  const following = rig.spawn(['sh', '-c', `exec ${asPod} logs -f target`], 'logs');
  await eventually(() => expect(following.logs()).toContain('started'));
  await rig.inPod(pod, 'echo later > /proc/1/fd/1');
  await eventually(() => expect(following.logs()).toContain('later'));
  await following.stop();
});
