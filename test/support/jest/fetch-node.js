import { tsImport } from 'tsx/esm/api';

/** Once, here, rather than by several workers at a time and against their timeouts. */
export default async function fetchNode() {
  await (await tsImport('../binaries.ts', import.meta.url)).binary('kubelet');
}
