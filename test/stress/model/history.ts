// What the cluster really held, as the server tells an administrator.
import assert from 'node:assert/strict';
import {
  type Client,
  configMap,
  endpointSlice,
  eventually,
  type Metadata,
  pod,
  secret,
  service,
  type Watch,
} from '../../support/index.ts';

export const makers = {
  configmaps: (metadata: Metadata) => configMap(metadata),
  secrets: (metadata: Metadata) => secret(metadata),
  services: (metadata: Metadata) => service(metadata, { clusterIP: 'None' }),
  endpointslices: (metadata: Metadata) => endpointSlice(metadata),
  pods: (metadata: Metadata, nodeName: string) => pod(metadata, { nodeName }),
};
export type Resource = keyof typeof makers;
export const resources = Object.keys(makers) as Resource[];
export const isShared = (resource: Resource) => resource === 'services' || resource === 'endpointslices';

export function collection(resource: Resource, namespace?: string) {
  const group = resource === 'endpointslices' ? '/apis/discovery.k8s.io/v1' : '/api/v1';
  return `${group}${namespace ? `/namespaces/${namespace}` : ''}/${resource}`;
}

/** One object from this version until its next change. It has no `object` while it does not exist. */
export interface State {
  version: number;
  object?: any;
}

/** Every state of every object that has the label `run`. No two objects of a resource share a name. */
export class History {
  /** The version of the last change. */
  latest = 0;
  private readonly timelines = new Map(resources.map((resource) => [resource, new Map<string, State[]>()]));
  private readonly watches = new Map<Resource, Watch>();

  constructor(
    private readonly admin: Client,
    private readonly run: string,
  ) {}

  async start() {
    for (const resource of resources) {
      const path = `${collection(resource)}?labelSelector=run%3D${this.run}&resourceVersion=0&timeoutSeconds=86400`;
      this.watches.set(resource, await this.admin.watch(path));
    }
  }

  names(resource: Resource) {
    return [...this.timelines.get(resource)!.keys()];
  }

  latestOf(resource: Resource) {
    return Math.max(...this.names(resource).map((name) => this.at(resource, name).version));
  }

  /** Oldest first, from before the object was made. */
  states(resource: Resource, name: string) {
    return this.timelines.get(resource)!.get(name) ?? [{ version: 0 }];
  }

  at(resource: Resource, name: string, version = Number.POSITIVE_INFINITY) {
    return this.states(resource, name).findLast((state) => state.version <= version)!;
  }

  /** Takes in a write. The server's watch cache has it too then, so the server itself gives no old answers. */
  async catchUp(resource: Resource, namespace: string) {
    const versions = (objects: any[]) => objects.map(({ metadata }) => metadata.resourceVersion).sort();
    const present = versions(await this.admin.list(collection(resource, namespace)));
    await eventually(() => {
      for (const { type, object } of this.watches.get(resource)!.events.splice(0)) {
        const { name, resourceVersion } = object.metadata;
        const state = { version: Number(resourceVersion), object: type === 'DELETED' ? undefined : object };
        this.timelines.get(resource)!.set(name, [...this.states(resource, name), state]);
        this.latest = Math.max(this.latest, state.version);
      }
      const objects = this.names(resource).map((name) => this.at(resource, name).object);
      assert.deepEqual(versions(objects.filter((object) => object?.metadata.namespace === namespace)), present);
    });
  }
}
