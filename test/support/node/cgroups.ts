import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { atExit } from '../run-directory.ts';

const root = '/sys/fs/cgroup';

export interface Cgroups {
  /** The top of the machine's tree in each hierarchy. */
  tops: string[];
  /** Where its processes outside pods go. */
  homes: string[];
  remove(): Promise<unknown>;
}

/** Gives a machine cgroups of its own, so that its kubelet neither sees nor touches another's. */
export function createCgroups(name: string): Cgroups {
  const unified = existsSync(join(root, 'cgroup.controllers'));
  // Version 2 hands controllers down only from a cgroup without processes, which ours is not. The root is exempt.
  const parents = unified ? [root] : ownCgroups();
  const tops = parents.map((parent) => join(parent, name));
  const remove = atExit(
    `for top; do for _ in $(seq 300); do
       [ -d "$top" ] || break; find "$top" -depth -type d -exec rmdir {} + || sleep 0.1
     done; done`,
    ...tops,
  );
  for (const top of tops) {
    mkdirSync(top);
    if (unified) continue;
    // A version 1 cpuset admits no process until it has CPUs and memory.
    for (const file of ['cpuset.cpus', 'cpuset.mems'].filter((file) => existsSync(join(top, file)))) {
      writeFileSync(join(top, file), readFileSync(join(top, '..', file)));
    }
  }
  return { tops, homes: unified ? [join(tops[0], 'init.scope')] : tops, remove };
}

function ownCgroups() {
  return readFileSync('/proc/self/cgroup', 'utf8')
    .trim()
    .split('\n')
    .map((line) => line.split(':'))
    .map(([, controllers, path]) => join(root, controllers.replace('name=', '') || 'unified', path))
    .filter(existsSync);
}
