import { tsImport } from 'tsx/esm/api';

/** The cluster dies with jest, as every daemon does. */
export default async function shareCluster() {
  if (process.env.OUTPOST_TEST_CLUSTER) return;
  const { openRunDirectory, startCluster, streamingResources } = await tsImport('../index.ts', import.meta.url);
  openRunDirectory();
  process.env.OUTPOST_TEST_CLUSTER = (await startCluster({ streaming: streamingResources })).dir;
}
