import { styleText } from 'node:util';
import { freePort, openRunDirectory, pod, startCluster, startHub, startInjector } from '../support/index.ts';

export const nodeName = 'shop-17';
/** kubelet's own question. */
export const podsOnNode = `/api/v1/pods?fieldSelector=spec.nodeName%3D${nodeName}`;

export const heading = (text: string) => console.log(`\n${styleText('bold', text)}`);

/** A cluster whose webhook injects its public name, one pod that it has injected, and a hub. All die with this process. */
export async function setScene(flags = {}) {
  openRunDirectory();
  heading('Starting etcd, kube-apiserver, an admission webhook and the hub, all on loopback');
  const cluster = await startCluster();
  await cluster.applyShippedRbac();
  await startInjector(cluster, await freePort());
  await cluster.admin.create(pod({ namespace: 'default', name: 'checkout' }, { nodeName }));
  const hub = await startHub({ cluster, nodeName, flags });
  console.log(`   API server  ${cluster.url}`);
  console.log(`   hub         ${hub.url} for kubelet, ${hub.secureUrl} for pods`);

  const clear = async () => {
    await hub.close();
    await cluster.stop();
  };
  return { cluster, hub, clear };
}
