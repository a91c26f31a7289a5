import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { expect, test } from '@jest/globals';
import { ownLoginOf } from '../../../src/server/forward/own-login.ts';
import { tempDir } from '../../support/index.ts';

const dir = tempDir('own-login');
const files = {
  'own.crt': 'OWN',
  'embedded.yaml': `clusters:\r\n- cluster:\r\n    certificate-authority-data: ${btoa('EMBEDDED')}\r\n`,
  'certificate.json': JSON.stringify({ users: [{ user: { 'client-certificate-data': btoa('CERT') } }] }),
  'token.yaml': 'users:\n- user:\n    client-certificate-data: ""\n    client-certificate: null\n    token: abc\n',
  'home/.kube/config': 'clusters:\n- cluster: {certificate-authority: ../../own.crt}\n',
};
for (const [name, text] of Object.entries(files)) {
  mkdirSync(dirname(join(dir, name)), { recursive: true });
  writeFileSync(join(dir, name), text);
}

test.each<[string[], Record<string, string>, boolean, string[]]>([
  [[], {}, false, []],
  [['--cacert', 'own.crt'], {}, false, ['OWN']],
  [['--client-certificate=any.pem'], {}, true, []],
  [['--kubeconfig', 'embedded.yaml'], { KUBECONFIG: 'certificate.json' }, false, ['EMBEDDED']],
  [[], { KUBECONFIG: 'absent:embedded.yaml:certificate.json' }, true, ['EMBEDDED']],
  [['--kubeconfig=token.yaml'], {}, false, []],
  [['--kubeconfig=/dev/zero'], {}, false, []],
  [['--kubeconfig='], { HOME: 'home' }, false, ['OWN']],
])('the login of a process with %j and %j', async (args, variables, hasCertificate, bundles) => {
  const env = { HOME: dir, ...variables };
  const child = spawn('/bin/sh', ['-c', 'echo; read line', 'client', ...args], { cwd: dir, env });
  try {
    await once(child.stdout, 'data');
    expect(await ownLoginOf(child.pid as number)).toEqual({ hasCertificate, bundles });
  } finally {
    child.kill();
  }
});
