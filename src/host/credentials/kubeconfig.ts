import { readFile } from 'node:fs/promises';
import { dirname, resolve } from 'node:path';
import { type Cluster, type Credential, serverUrl } from '../../kube/credentials.ts';
import { certificatesIn, parseKeyPair } from '../pki/key-pair.ts';
import type { ExecConfig } from './exec-plugin.ts';

type Mapping = Record<string, unknown>;

/** What a kubeconfig's current context comes to, with every file that it names read. */
export interface AuthInfo {
  readonly cluster: Cluster;
  readonly credential: Credential;
  readonly exec?: ExecConfig;
  /** The user's name in the file, which proves nothing. */
  readonly user?: string;
  /** Why there is no credential, where the rest can do without. */
  readonly problem?: string;
}

/** Reads a file, and may note that it did. */
export type Read = (file: string) => Promise<string>;

export const readText: Read = (file) => readFile(file, 'utf8');

/** A user that cannot be read gives a `problem`; anything else that is wrong throws. No message quotes the file. */
export async function readKubeconfig(file: string, read: Read = readText): Promise<AuthInfo> {
  return parseKubeconfig(await read(file), dirname(resolve(file)), read);
}

export async function parseKubeconfig(text: string, dir: string, read: Read): Promise<AuthInfo> {
  const config = await parseYaml(text);
  const context = entry(config, 'context', textOf(config, 'current-context'));
  const cluster = entry(config, 'cluster', textOf(context, 'cluster'));
  if (!cluster.server) throw new Error('it names no cluster with a server');
  const server = serverUrl(String(cluster.server));
  if (!server) throw new Error(`its server ${JSON.stringify(cluster.server)} is not an https:// URL`);
  const user = entry(config, 'user', textOf(context, 'user'));
  for (const key of ['auth-provider', 'username', 'as']) {
    if (user[key]) throw new Error(`its user has "${key}", which outpost lacks; use a certificate, a token or exec`);
  }

  async function content(from: Mapping, key: string): Promise<string | undefined> {
    const [data, path] = [textOf(from, `${key}-data`), textOf(from, key)];
    return data ? Buffer.from(data, 'base64').toString() : path && read(resolve(dir, path));
  }

  const ca = await content(cluster, 'certificate-authority');
  const login = {
    cluster: {
      servers: [server],
      ca: ca === undefined ? undefined : authorities(ca),
      serverName: textOf(cluster, 'tls-server-name'),
      insecureSkipVerify: cluster['insecure-skip-tls-verify'] === true,
      proxyUrl: textOf(cluster, 'proxy-url'),
    },
    user: textOf(context, 'user'),
  };
  const exec = user.exec ? execConfig(user.exec as Mapping, dir, cluster, ca) : undefined;
  try {
    const [cert, key] = [await content(user, 'client-certificate'), await content(user, 'client-key')];
    const tokenFile = textOf(user, 'tokenFile');
    const token = (tokenFile ? await read(resolve(dir, tokenFile)) : textOf(user, 'token'))?.trim();
    if (token !== undefined && !/^[ -~]+$/.test(token)) throw new Error('the token is not one line of text');
    const pair = cert === undefined ? undefined : parseKeyPair(cert, key ?? cert, 'the client certificate');
    return { ...login, credential: { ...pair, token }, exec: pair || token ? undefined : exec };
  } catch (error) {
    return { ...login, credential: {}, problem: (error as Error).message };
  }
}

/** The certificates alone, without whatever an editor has put around them. */
export function authorities(pem: string): string {
  const certificates = certificatesIn(pem);
  if (certificates.length === 0) throw new Error('the certificate authority holds no PEM certificate');
  return certificates.join('');
}

async function parseYaml(text: string): Promise<Mapping> {
  const { load, YAMLException } = await import('js-yaml');
  try {
    return (load(text) ?? {}) as Mapping;
  } catch (error) {
    if (!(error instanceof YAMLException)) throw error;
    throw new Error(`it is not YAML${error.mark ? ` (line ${error.mark.line + 1})` : ''}: ${error.reason}`);
  }
}

/** The entry of that name or, where none is named, the only one. */
function entry(config: Mapping, kind: 'context' | 'cluster' | 'user', name: string | undefined): Mapping {
  const entries = config[`${kind}s`] ?? [];
  if (!Array.isArray(entries)) throw new Error(`its ${kind}s are not a list`);
  if (name === undefined && entries.length > 1) throw new Error(`it has several ${kind}s and chooses none`);
  const found = name === undefined ? entries[0] : entries.find((one) => String(one?.name) === name);
  if (name !== undefined && !found) throw new Error(`it has no ${kind} named ${JSON.stringify(name)}`);
  return found?.[kind] ?? {};
}

function textOf(mapping: Mapping, key: string): string | undefined {
  const value = mapping[key] ?? '';
  if (typeof value === 'object') throw new Error(`its ${key} is not text`);
  return String(value) || undefined;
}

function execConfig(exec: Mapping, dir: string, cluster: Mapping, ca: string | undefined): ExecConfig {
  const [command, apiVersion] = [textOf(exec, 'command'), textOf(exec, 'apiVersion')];
  const [args, env, extensions] = [exec.args ?? [], exec.env ?? [], cluster.extensions ?? []];
  if (!command || !apiVersion || !Array.isArray(args) || !Array.isArray(env) || !Array.isArray(extensions)) {
    throw new Error('its exec needs a command and an apiVersion, and lists for args and env');
  }
  const clusterInfo = {
    server: cluster.server,
    'tls-server-name': cluster['tls-server-name'],
    'insecure-skip-tls-verify': cluster['insecure-skip-tls-verify'],
    'certificate-authority-data': ca && Buffer.from(ca).toString('base64'),
    'proxy-url': cluster['proxy-url'],
    config: extensions.find((one) => one?.name === 'client.authentication.k8s.io/exec')?.extension,
  };
  return {
    command: command.includes('/') ? resolve(dir, command) : command,
    args: args.map(String),
    env: Object.fromEntries(env.map((one) => [one?.name, String(one?.value ?? '')])),
    apiVersion,
    cluster: exec.provideClusterInfo === true ? clusterInfo : undefined,
  };
}
