import { type Client, protobuf } from '../client.ts';
import { addressAt, blockPath, calicoApi } from './ipam.ts';

export const annotation = (name: string) => `cni.projectcalico.org/${name}`;

const handles = `${calicoApi}/ipamhandles`;

export function unless404(error: any) {
  if (error.status !== 404) throw error;
}

/** Makes the requests of Calico's CNI plugin, in its order, for the pods of one namespace. It sets up no interface. */
export class StandInPlugin {
  /** Awaited before each request, which it gets as `METHOD PATH`. */
  before: (request: string) => unknown = () => {};
  private readonly network: string;
  private readonly settings: any;

  constructor(
    private readonly client: Client,
    /** The text of its CNI configuration. */
    config: string,
    private readonly namespace: string,
    /** Those that its node has. A pod gets an address from each. */
    private readonly blocks: string[],
  ) {
    const { name, plugins } = JSON.parse(config);
    this.network = name;
    this.settings = plugins[0];
  }

  /** Resolves to the pod's addresses. After a failure the runtime has to call `del`. */
  async add(name: string, sandbox: string): Promise<string[]> {
    await this.getPod(name);
    await this.ask('GET', `/api/v1/namespaces/${this.namespace}`);
    const { uid, annotations = {} } = await this.getPod(name);
    const given = annotations[annotation('ipAddrsNoIpam')];
    if (given && !this.settings.feature_control?.ip_addrs_no_ipam) throw new Error('the feature is off');
    const addresses: string[] = JSON.parse(given ?? '[]');
    for (const cidr of given ? [] : this.blocks) addresses.push(await this.allocate(name, sandbox, cidr));
    if (addresses.length === 0) throw new Error('no address');
    const nets = addresses.map((address) => `${address}/${address.includes(':') ? 128 : 32}`);
    await this.annotate(name, { uid }, { podIP: nets[0], podIPs: nets.join(), containerID: sandbox });
    return addresses;
  }

  async del(name: string, sandbox: string) {
    const pod = await this.getPod(name).catch(unless404);
    if (pod && (pod.annotations?.[annotation('containerID')] ?? sandbox) === sandbox) {
      const { uid, resourceVersion } = pod;
      await this.annotate(name, { uid, resourceVersion }, { podIP: '', podIPs: '' }).catch(unless404);
    }
    // The second is how its early versions named a handle.
    for (const handle of [`${this.network}.${sandbox}`, `${this.namespace}.${name}`]) await this.release(handle);
  }

  private async getPod(name: string) {
    await this.ask('GET', `${calicoApi}/clusterinformations/default`);
    return (await this.ask('GET', this.podPath(name))).metadata;
  }

  private annotate(name: string, preconditions: object, values: Record<string, string>) {
    const annotations = Object.fromEntries(Object.entries(values).map(([key, value]) => [annotation(key), value]));
    return this.ask('PATCH', `${this.podPath(name)}/status`, { metadata: { ...preconditions, annotations } });
  }

  private async allocate(pod: string, sandbox: string, cidr: string) {
    const handleID = `${this.network}.${sandbox}`;
    const block = await this.ask('GET', blockPath(cidr));
    const { spec } = block;
    // Calico takes the address that has been free longest. The newest shows sooner that one was freed by mistake.
    const ordinal = spec.unallocated.pop();
    if (ordinal === undefined) throw new Error('the block is full');
    spec.allocations[ordinal] = spec.attributes.length;
    spec.attributes.push({ handle_id: handleID, secondary: { namespace: this.namespace, pod } });

    const handle = await this.ask('GET', `${handles}/${handleID}`).catch(unless404);
    const counts = { spec: { handleID, block: { ...handle?.spec.block, [cidr]: 1 } } };
    const fresh = { apiVersion: block.apiVersion, kind: 'IPAMHandle', metadata: { name: handleID } };
    if (handle) await this.ask('PUT', `${handles}/${handleID}`, { ...handle, ...counts });
    else await this.ask('POST', handles, { ...fresh, ...counts });
    await this.ask('PUT', blockPath(cidr), block);
    return addressAt(cidr, ordinal);
  }

  private async release(handleID: string) {
    const handle = await this.ask('GET', `${handles}/${handleID}`).catch(unless404);
    if (!handle) return;
    for (const cidr of Object.keys(handle.spec.block)) {
      const block = await this.ask('GET', blockPath(cidr));
      const { spec } = block;
      const index = spec.attributes.findIndex((it: any) => it.handle_id === handleID);
      if (index < 0) continue;
      spec.unallocated.push(spec.allocations.indexOf(index));
      spec.attributes.splice(index, 1);
      spec.allocations = spec.allocations.map((it: any) => (it === index ? null : it > index ? it - 1 : it));
      await this.ask('PUT', blockPath(cidr), block);
    }
    await this.ask('DELETE', `${handles}/${handleID}`);
  }

  private podPath(name: string) {
    return `/api/v1/namespaces/${this.namespace}/pods/${name}`;
  }

  /** It accepts protobuf for the built-in kinds, but only after JSON, which is all that it can read. */
  private async ask(method: string, path: string, body?: object) {
    await this.before(`${method} ${path}`);
    const prefix = new URL(this.settings.kubernetes?.k8s_api_root ?? 'https://unset').pathname.replace(/\/$/, '');
    const headers = method === 'PATCH' ? { 'content-type': 'application/strategic-merge-patch+json' } : {};
    return this.client.json(prefix + path, { method, body, headers, accept: `application/json,${protobuf}` });
  }
}
