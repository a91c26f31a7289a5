import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, readlinkSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { CURRENT_RELEASE, ENVIRONMENT_FILE, HUB_UNIT_FILE, RUNTIME_DIR, SETTINGS_FILE } from './layout.ts';

const NOTE = join(RUNTIME_DIR, 'started-with');

/** What the hub reads only as it starts, apart from its unit and its settings. */
export interface StartInputs {
  readonly filterModule: readonly string[];
  readonly tlsCertFile?: string;
  readonly tlsPrivateKeyFile?: string;
  readonly cacheKeyFile?: string;
  readonly nodeName: string;
  readonly credentials: { readonly followed: { readonly login: { readonly cluster: object; readonly exec?: object } } };
}

/** The installed hub notes what it started with, so that `install` can tell whether a restart would change anything. */
export function noteStart(inputs: StartInputs): void {
  if (process.env.RUNTIME_DIRECTORY !== RUNTIME_DIR) return;
  try {
    writeFileSync(NOTE, fingerprint(inputs));
  } catch {
    // A full /run costs only a needless restart.
  }
}

export function hasStartedWith(inputs: StartInputs): boolean {
  return existsSync(NOTE) && readFileSync(NOTE, 'utf8') === fingerprint(inputs);
}

function fingerprint(inputs: StartInputs): string {
  const { cluster, exec } = inputs.credentials.followed.login;
  const dropInDir = `${HUB_UNIT_FILE}.d`;
  const dropIns = existsSync(dropInDir) ? readdirSync(dropInDir).map((name) => join(dropInDir, name)) : [];
  // systemd's credentials are there only for the unit itself.
  const keyFile = inputs.cacheKeyFile?.startsWith('/run/credentials/') ? undefined : inputs.cacheKeyFile;
  const named = [...inputs.filterModule, inputs.tlsCertFile, inputs.tlsPrivateKeyFile, keyFile];
  const texts = [SETTINGS_FILE, ENVIRONMENT_FILE, HUB_UNIT_FILE, ...dropIns.sort(), ...named].map(
    (file) => file && statSync(file, { throwIfNoEntry: false })?.isFile() && readFileSync(file, 'latin1'),
  );
  // The CA is followed while the hub runs.
  const all = [readlinkSync(CURRENT_RELEASE), inputs.nodeName, { ...cluster, ca: undefined }, exec, texts];
  return createHash('sha256').update(JSON.stringify(all)).digest('hex');
}
