import { outpostCommand } from '../../support/hub.ts';
import { image } from '../../support/node/image.ts';
import type { Rig } from '../../support/node/index.ts';

/** Another name of the one image, which a test can take off the node. */
export const secondTag = 'images.invalid/busybox:2';

/** What a technician finds beside the shop's pods. */
export async function createPatients(rig: Rig) {
  await rig.run(['ctr', '--namespace=k8s.io', 'images', 'tag', image, secondTag]);
  const shell = (script: string) => ['sh', '-c', script];
  const helper = (name: string, script: string) => ({ name, image, imagePullPolicy: 'Never', command: shell(script) });
  const untilStopped = 'trap exit TERM; sleep 2147483647 & wait';
  const [scales, printer, broken] = await rig.cluster.admin.createAll([
    rig.pod(
      { name: 'scales' },
      {
        script: `echo "weighing, $(cat /notes/hook 2>/dev/null)"; ${untilStopped}`,
        volumes: { notes: { emptyDir: {} } },
        terminationGracePeriodSeconds: 20,
        initContainers: [
          helper('prepare', 'echo prepared'),
          { ...helper('side', untilStopped), restartPolicy: 'Always' },
        ],
        container: {
          lifecycle: { preStop: { exec: { command: shell('echo after the hook >/notes/hook') } } },
          readinessProbe: {
            exec: { command: shell('! test -e /notes/jammed') },
            periodSeconds: 1,
            failureThreshold: 1,
          },
        },
      },
    ),
    rig.pod({ name: 'printer' }, { container: { image: secondTag } }),
    rig.pod({ name: 'broken' }, { script: 'echo out of paper; exit 3' }),
  ]);
  return { scales, printer, broken };
}

/** Runs a command line of `outpost` on the node. `rows` are its output's cells. */
export async function outpost(rig: Rig, line: string) {
  const result = await rig.attempt([...outpostCommand, ...line.split(' ')]);
  return { ...result, rows: result.stdout.split('\n').map((row) => row.split(/ {3,}/)) };
}
