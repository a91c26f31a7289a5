import { tsImport } from 'tsx/esm/api';

/** Once, here, rather than by several workers at a time and against their timeouts. */
export default async function fetchNode() {
  const { binary } = await tsImport('../binaries.ts', import.meta.url);
  for (const name of ['kubelet', 'coredns']) await binary(name);
}
