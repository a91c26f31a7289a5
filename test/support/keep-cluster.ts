import { openRunDirectory, startCluster, streamingResources } from './index.ts';

openRunDirectory();
const cluster = await startCluster({ streaming: streamingResources });
console.log(
  `Test runs use this cluster until you press Ctrl-C, given:\n\n  export OUTPOST_TEST_CLUSTER=${cluster.dir}`,
);
