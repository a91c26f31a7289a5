// The filter contract. It is published as `kube-outpost/filter`, so it imports nothing.

/** The client gets the object as the server sent it. */
export const unchanged: unique symbol = Symbol.for('kube-outpost.unchanged');
/** The object is absent from a list, DELETED in a watch and 404 on a get. */
export const hidden: unique symbol = Symbol.for('kube-outpost.hidden');

export type Outcome<T> = T | typeof unchanged | typeof hidden;

export interface Address {
  /** A name or an IP address, without brackets. */
  readonly host: string;
  readonly port: number;
}

/** What stays the same while the hub runs. `host` and `port` are where pods reach it. */
export interface Hub extends Address {
  readonly nodeName: string;
  /** Where the hub itself reaches the API server. */
  readonly apiServer?: Address;
  /** PEM of the hub's own CA. */
  readonly localCa?: string;
  /** `masterservice` is on, so pods' environment names the hub. */
  readonly redirectsPods?: boolean;
  /** `--host-network-service-addr` */
  readonly hostNetworkService?: Address;
  /** `--enable-pool-service-topology` */
  readonly poolTopology: boolean;
}

/** What a Service says about its endpoints. */
export interface ServiceTraits {
  /** Where its annotation `openyurt.io/topologyKeys` keeps its traffic. */
  readonly topology?: 'node' | 'pool';
  readonly publishesNotReady?: boolean;
}

/** What kubelet last said about a pod. A part that it has not said is absent. */
export interface LocalPod {
  readonly uid?: string;
  readonly ips?: readonly string[];
  readonly ready?: boolean;
  /** The cluster knew it without an IP, so it is in no slice. These Services select it, and reach it on these ports. */
  readonly missingFrom?: Readonly<Record<string, SlicePort[]>>;
}

export interface SlicePort {
  readonly name: string;
  readonly protocol: string;
  readonly port: number;
}

/** What a filter can ask to know. When one changes, open watches get the objects that now come out differently. */
export interface Inputs {
  /** By `NAMESPACE/NAME`; only the Services that have a trait. */
  readonly services: ReadonlyMap<string, ServiceTraits>;
  /** This node's pool: "" when it has none, absent while that is not known. */
  readonly pool: string | undefined;
  /** The names of the pool's nodes. Absent while they are not known, or no Service keeps its traffic in the pool. */
  readonly poolNodes: ReadonlySet<string> | undefined;
  /** By `NAMESPACE/NAME`. Empty except during an outage, and after it until the cluster has caught up. */
  readonly localPods: ReadonlyMap<string, LocalPod>;
  /** What the site's other kubelets report, by `NODE/NAMESPACE/NAME`. Empty while the cluster is right about them. */
  readonly peerPods: ReadonlyMap<string, LocalPod>;
  /** Absent except during an outage, and for a minute after it. */
  readonly outage?: Outage | undefined;
  /** The hub now serves a certificate that the cluster signed. While that is pending or expired, it serves its own. */
  readonly clusterSigned: boolean;
  /** Absent until the hub can take the traffic of the `kubernetes` Service. */
  readonly forwarding?: Forwarding | undefined;
}

export interface Outage {
  /** It has lasted ten seconds, so other sites count as out of reach. */
  readonly long: boolean;
  /** The names of the site's other nodes, by whether their hubs are heard on the LAN. One never heard is in neither. */
  readonly livePeers: ReadonlySet<string>;
  readonly silentPeers: ReadonlySet<string>;
  /** By an EndpointSlice's `NAMESPACE/NAME`. */
  readonly slices: ReadonlyMap<string, SliceFacts>;
}

export interface SliceFacts {
  /** The endpoints that were ready when the link dropped, each by its pod's UID or else its address. */
  readonly wasReady: readonly string[];
  /** The nodes that have ready endpoints in the Service's other slices. "" stands for all that are not of this site. */
  readonly readyInSiblings: readonly string[];
}

export interface Forwarding {
  /** Where the hub takes that traffic, on `hub.host`. */
  readonly port: number;
  /** PEM of the CA that vouches for the hub under the Service's ClusterIP and names too. */
  readonly ca: string;
}

export type InputName = keyof Inputs;
/** `resource` is the one of the filter's `resources` that the object belongs to. */
export type Context<I extends InputName = never> = { readonly hub: Hub; readonly resource: string } & Pick<Inputs, I>;

/** The part of an object that is known without decoding it. */
export interface Glimpse {
  readonly meta: { readonly namespace: string; readonly name: string };
  readonly labels: Readonly<Record<string, string>>;
  /** These two are quicker than `meta` and `labels`. */
  readonly namespace: string;
  label(key: string): string | undefined;
}

/** What decides which filters run. */
export interface Setup {
  readonly workingMode: string;
  /** Who signed the certificate that pods see: the hub, the cluster on request, or whoever made `--tls-cert-file`. */
  readonly servingCert: 'local' | 'cluster' | 'file';
  /** `--network-plugin` */
  readonly networkPlugin?: string | undefined;
  isEnabled(filter: string): boolean;
}

export interface Filter<T = unknown, I extends InputName = InputName> {
  /** Lower-case letters, digits and dashes. */
  readonly name: string;
  readonly aliases?: readonly string[];
  /** One line, for `outpost filters`. */
  readonly summary: string;
  /** Plural and group, as kubectl spells them: `pods`, `endpointslices.discovery.k8s.io`. */
  readonly resources: readonly string[];
  /** Whose answers it rewrites by default: User-Agents up to the first slash, or `*` for all. */
  readonly agents: readonly string[];
  /** A module's place in the order: the name of a built-in filter. With neither, it runs last. */
  readonly before?: string;
  readonly after?: string;
  readonly inputs?: readonly I[];
  /**
   * For built-in filters: by resource, the paths that `rewrite` reads or changes. Without them it gets the whole
   * object, and the server is asked for JSON.
   */
  readonly fields?: Readonly<Record<string, readonly string[]>>;
  /**
   * An object whose bytes have none of these strings is not decoded. A built-in filter may give a function,
   * which returns undefined to see every object, or no strings to see none.
   */
  readonly onlyIfContains?: readonly string[] | ((context: Context<I>) => readonly string[] | undefined);
  /** For built-in filters: paths whose presence counts as one of those strings. */
  readonly orSets?: readonly string[];
  /** An object that fails this is not decoded either. */
  onlyIf?(object: Glimpse, context: Context<I>): boolean;
  /** True unless given. */
  enabledByDefault?(setup: Setup): boolean;
  /** Why the hub must not start with this filter on, if so. */
  refusal?(setup: Setup): string | undefined;
  /** Pure and synchronous. If it throws, the object stays as it was. */
  rewrite(object: T, context: Context<I>, glimpse: Glimpse): Outcome<T>;
}

export function defineFilter<T, I extends InputName = never>(filter: Filter<T, I>): Filter<T, I> {
  return filter;
}

export function isNamed(object: Glimpse, namespace: string, name: string): boolean {
  return object.namespace === namespace && object.meta.name === name;
}

/** For a filter that sends pods to the hub: they must be able to verify it. */
export function podsMustTrustHub(setup: Setup): string | undefined {
  if (setup.servingCert !== 'local' || setup.isEnabled('rootca')) return undefined;
  return 'it sends pods to the hub, whose CA they get only from rootca. Keep rootca on, or use --serving-cert=cluster';
}
