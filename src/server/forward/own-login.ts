import { createReadStream } from 'node:fs';
import { open } from 'node:fs/promises';
import { dirname, isAbsolute, join } from 'node:path';
import { text } from 'node:stream/consumers';

const EMBEDDED_CA = /certificate-authority-data"?: *["']?([\w+/=]+)/g;
const CA_FILE = /certificate-authority"?: *["']?([^\s"',}]+)/g;
const CLIENT_CERTIFICATE = /client-certificate(-data)?"?: *["']?(?!null\b)[\w/.]/;
/** As kubectl, curl and wget spell them. */
const CA_FLAGS = ['--certificate-authority', '--cacert', '--ca-certificate'];
const CERTIFICATE_FLAGS = ['--client-certificate', '--cert', '--certificate'];
const MAX_FILES = 4;

/** What a process in a pod shows of a login other than its service account's. */
export interface OwnLogin {
  readonly hasCertificate: boolean;
  /** PEM. */
  readonly bundles: readonly string[];
}

/** Judges by the command line, and by the kubeconfig that client-go would choose. */
export async function ownLoginOf(pid: number): Promise<OwnLogin> {
  const words = async (name: string): Promise<string[]> => (await readStart(`/proc/${pid}/${name}`)).split('\0');
  const [args, environment] = await Promise.all([words('cmdline'), words('environ')]);
  const variable = (name: string): string | undefined =>
    environment.find((it) => it.startsWith(`${name}=`))?.slice(name.length + 1);
  const read = (path: string): Promise<string> =>
    readSmallFile(`/proc/${pid}/${isAbsolute(path) ? 'root' : 'cwd'}/${path}`).catch(() => '');

  const chosen =
    valuesOf(args, ['--kubeconfig', '-kubeconfig']).at(-1) ||
    variable('KUBECONFIG') ||
    `${variable('HOME') ?? ''}/.kube/config`;
  let hasCertificate = valuesOf(args, CERTIFICATE_FLAGS).length > 0;
  const bundles: string[] = [];
  const caFiles = valuesOf(args, CA_FLAGS);
  for (const path of chosen.split(':', MAX_FILES)) {
    const kubeconfig = await read(path);
    hasCertificate ||= CLIENT_CERTIFICATE.test(kubeconfig);
    bundles.push(embeddedCasIn(kubeconfig).join('\n'));
    for (const [, file = ''] of kubeconfig.matchAll(CA_FILE)) {
      caFiles.push(isAbsolute(file) ? file : join(dirname(path), file));
    }
  }
  for (const file of caFiles.slice(0, MAX_FILES)) bundles.push(await read(file));
  return { hasCertificate, bundles: bundles.filter(Boolean) };
}

export function embeddedCasIn(kubeconfig: string): string[] {
  return [...kubeconfig.matchAll(EMBEDDED_CA)].map(([, data]) => Buffer.from(`${data}`, 'base64').toString());
}

function valuesOf(args: readonly string[], flags: readonly string[]): string[] {
  return args.flatMap((arg, i) => {
    const [name = '', value = args[i + 1] ?? ''] = arg.split(/=(.*)/s);
    return flags.includes(name) && value ? [value] : [];
  });
}

const MAX_BYTES = 1 << 18;
const O_PATH = 0o10000000;

/** A pod decides how long its files are, its command line and environment among them. */
export function readStart(path: string): Promise<string> {
  return text(createReadStream(path, { end: MAX_BYTES - 1, highWaterMark: 1 << 14 }));
}

/** A pod may have put a link to a device or a pipe there. O_PATH finds the file without opening it. */
export async function readSmallFile(path: string): Promise<string> {
  const found = await open(path, O_PATH);
  try {
    const stats = await found.stat();
    return stats.isFile() && stats.size > 0 ? await readStart(`/proc/self/fd/${found.fd}`) : '';
  } finally {
    await found.close();
  }
}
