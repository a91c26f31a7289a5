import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { dump } from 'js-yaml';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { openCredentials } from '../../../src/host/credentials/credentials.ts';
import type { LoginOptions } from '../../../src/host/credentials/logins.ts';
import { createUpstream } from '../../../src/upstream/upstream.ts';
import { type Cluster, sharedCluster, tempDir } from '../../support/index.ts';
import { asking, closeLater, recordingLog } from '../upstream/connect.ts';

/** Credentials and a client, put together as the hub does. */
export async function logIn(options: LoginOptions) {
  const log = recordingLog();
  const credentials = closeLater(await openCredentials(options, log, SYSTEM_CLOCK));
  const upstream = closeLater(createUpstream({ cluster: credentials.cluster, credentials, log, clock: SYSTEM_CLOCK }));
  credentials.start((given) => createUpstream({ ...given, clock: SYSTEM_CLOCK }));
  return { credentials, link: upstream.link, log, ...asking(upstream.resuming(upstream.send)) };
}

/** A directory with a kubeconfig, the cluster's CA as `ca.crt`, and the given files. */
export function kubeconfigWith(user: object, files: Record<string, string> = {}, cluster: Cluster = sharedCluster()) {
  const dir = tempDir();
  const config = dump({
    'current-context': 'here',
    contexts: [
      { name: 'there', context: { cluster: 'there', user: 'other' } },
      { name: 'here', context: { cluster: 'here', user: 'me' } },
    ],
    clusters: [
      { name: 'there', cluster: { server: 'https://127.0.0.1:1' } },
      { name: 'here', cluster: { server: cluster.url, 'certificate-authority': 'ca.crt' } },
    ],
    users: [
      { name: 'other', user: { tokenFile: 'absent' } },
      { name: 'me', user },
    ],
  });
  const write = (name: string, text: string) => writeFileSync(join(dir, name), text, { mode: 0o700 });
  for (const [name, text] of Object.entries({ config, 'ca.crt': cluster.ca, ...files })) write(name, text);
  return { dir, write, config, kubeconfig: join(dir, 'config') };
}
