import { isDeepStrictEqual } from 'node:util';
import { crc32 } from 'node:zlib';
import type { Clock } from '../base/clock.ts';
import { Notifier } from '../base/notifier.ts';
import type { Outage, SliceFacts } from '../filtering/api.ts';
import type { Link } from '../kube/handler.ts';
import { type EndpointSlice, endpointId, isReady, isServing, keyOf, SERVICE_NAME_LABEL } from '../kube/objects.ts';
import { compareVersions } from '../kube/query.ts';
import type { Records, Tables } from '../store/table.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';

const LONG_MS = 10_000;
/** A link that is down this soon after the start has been down for who knows how long. */
const BOOT_MS = 5000;
/** By then every node that came back with this one has told the cluster about its pods. */
const STEADY_MS = 60_000;
/** Slices pass in bursts. */
const PUBLISH_MS = 20;

const sliceFields = fields<EndpointSlice>([
  'addressType',
  'ports.name',
  ...['addresses', 'conditions', 'nodeName', 'targetRef.uid'].map((field) => `endpoints.${field}`),
]);

interface SeenSlice {
  readonly version: string;
  /** Absent where the slice has to be read again when it next passes. */
  readonly checksum: number | undefined;
  /** Equal for the slices of one Service, address family and set of ports. */
  readonly group: string;
  readonly readyNodes: ReadonlySet<string>;
  readonly wasReady: readonly string[];
  /** What `wasReady` becomes if the link drops again: also the endpoints that have become ready since. */
  readonly everReady: readonly string[];
}

/**
 * What `siteendpoints` has to know around an outage. It learns the EndpointSlices as they pass that filter, so it needs
 * no permission and no watch of its own, and holds nothing while the link is steady. It notifies when `current` changes.
 */
export class OutageTracker extends Notifier {
  current: Outage | undefined;
  readonly close: () => void;
  readonly #nodeName: string;
  readonly #link: Link;
  /** `wasReady` of the slices that have lost a ready endpoint since. After a reboot the cache has only their new state. */
  readonly #held: Records<readonly string[]>;
  readonly #slices = new Map<string, SeenSlice>();
  /** The slices that have not passed since a list began. One that was deleted in a gap of the watch never will. */
  readonly #unlisted = new Set<string>();
  #peers: Pick<Outage, 'livePeers' | 'silentPeers'> = { livePeers: new Set(), silentPeers: new Set() };
  #long = false;
  #timer: NodeJS.Timeout | undefined;
  #publishing: NodeJS.Timeout | undefined;

  constructor(nodeName: string, tables: Tables, link: Link, clock: Clock) {
    super();
    this.#nodeName = nodeName;
    this.#link = link;
    this.#held = tables.table('held-endpoints');
    const bootsUntil = clock.now() + BOOT_MS;
    const stop = link.onChange(() => this.#follow(clock.now() < bootsUntil));
    this.close = (): void => {
      stop();
      for (const timer of [this.#timer, this.#publishing]) clearTimeout(timer);
    };
    if (!link.online || this.#held.size > 0) this.#follow(true);
    this.#held.onRestore?.(() => {
      if (this.current) this.#publish();
      else if (this.#held.size > 0) this.#follow(true);
    });
  }

  setPeers(livePeers: ReadonlySet<string>, silentPeers: ReadonlySet<string>): void {
    this.#peers = { livePeers, silentPeers };
    if (this.current) this.#publish();
  }

  /** A slice has come to the filter, with what earlier filters have made of it. */
  noticed(object: RawObject): void {
    if (!this.current || object.type.kind !== 'EndpointSlice') return;
    const key = keyOf(object.meta);
    const seen = this.#slices.get(key);
    this.#unlisted.delete(key);
    const [version, checksum] = [object.meta.resourceVersion, crc32(object.bytes)];
    if (seen && (seen.checksum === checksum || compareVersions(version, seen.version) < 0)) return;
    const { addressType, ports, endpoints: given } = sliceFields.read(object);
    const endpoints = given ?? [];
    const ready = endpoints.filter(isReady).map(endpointId);
    // A slice that first passes with the link up has nothing from before the outage.
    const wasReady = seen?.wasReady ?? [
      ...new Set([...(this.#held.get(key) ?? []), ...(this.#link.online ? [] : ready)]),
    ];
    const before = new Set(wasReady);
    const unready = endpoints.flatMap((it) => (!isReady(it) && before.has(endpointId(it)) ? endpointId(it) : []));
    const everReady = [...ready, ...unready];
    if (unready.length > 0 && this.#held.get(key) !== wasReady) this.#held.set(key, wasReady);
    const portNames = (ports ?? []).map(({ name }) => name).sort();
    const group = JSON.stringify([object.namespace, object.label(SERVICE_NAME_LABEL) ?? key, addressType, portNames]);
    const readyNodes = new Set(endpoints.filter(isServing).map(({ nodeName = '' }) => nodeName));
    this.#slices.set(key, { version, checksum, group, readyNodes, wasReady, everReady });
    // Most changes are other sites' and alter no fact, and publishing takes time for every endpoint of the cluster.
    const sameFacts =
      seen?.group === group && isDeepStrictEqual(this.#placesOf(seen.readyNodes), this.#placesOf(readyNodes));
    if (!sameFacts) this.#publishSoon();
  }

  gone(object: RawObject): void {
    this.#held.delete(keyOf(object.meta));
    if (this.#slices.delete(keyOf(object.meta))) this.#publishSoon();
  }

  /** A client begins to list the slices of a namespace, or of all for "". */
  listing(namespace: string): void {
    const prefix = namespace && `${namespace}/`;
    for (const key of this.#slices.keys()) if (key.startsWith(prefix)) this.#unlisted.add(key);
  }

  /** The slices that the list lacked no longer count for their siblings, unless they pass again. */
  listed(): void {
    for (const key of this.#unlisted) {
      const seen = this.#slices.get(key);
      if (seen) this.#slices.set(key, { ...seen, checksum: undefined, readyNodes: new Set() });
      this.#publishSoon();
    }
    this.#unlisted.clear();
  }

  /** A few seconds of link change nothing: the outage is over only once the link has been steady. */
  #follow(booting: boolean): void {
    const lengthen = (): void => {
      this.#long = true;
      this.#publish();
    };
    clearTimeout(this.#timer);
    if (this.#link.online) this.#timer = setTimeout(() => this.#end(), STEADY_MS).unref();
    else {
      for (const [key, seen] of this.#slices) this.#slices.set(key, { ...seen, wasReady: seen.everReady });
      if (booting) this.#long = true;
      else this.#timer = setTimeout(lengthen, LONG_MS).unref();
    }
    this.#publish();
  }

  #end(): void {
    clearTimeout(this.#publishing);
    this.#publishing = undefined;
    this.#held.clear();
    this.#unlisted.clear();
    this.#slices.clear();
    this.#long = false;
    this.current = undefined;
    this.notify();
  }

  /** The nodes of this site among them, and "" for all others. */
  #placesOf(nodes: ReadonlySet<string>): Set<string> {
    const { livePeers, silentPeers } = this.#peers;
    const isOfSite = (node: string): boolean => node === this.#nodeName || livePeers.has(node) || silentPeers.has(node);
    return new Set([...nodes].map((node) => (isOfSite(node) ? node : '')));
  }

  #publishSoon(): void {
    this.#publishing ??= setTimeout(() => this.#publish(), PUBLISH_MS);
  }

  #publish(): void {
    clearTimeout(this.#publishing);
    this.#publishing = undefined;
    const { livePeers, silentPeers } = this.#peers;
    /** For each group: by node, how many of its slices have a ready endpoint there. */
    const groups = new Map<string, Map<string, number>>();
    const seen = [...this.#slices].map(([key, { group, readyNodes, wasReady }]) => {
      const nodes = this.#placesOf(readyNodes);
      const counts = groups.get(group) ?? new Map<string, number>();
      for (const node of nodes) counts.set(node, (counts.get(node) ?? 0) + 1);
      groups.set(group, counts);
      return { key, nodes, counts, wasReady };
    });
    const slices = new Map<string, SliceFacts>(
      [...this.#held].map(([key, wasReady]) => [key, { wasReady, readyInSiblings: [] }]),
    );
    for (const { key, nodes, counts, wasReady } of seen) {
      const readyInSiblings = [...counts]
        .flatMap(([node, count]) => (count > Number(nodes.has(node)) ? node : []))
        .sort();
      if (wasReady.length + readyInSiblings.length > 0) slices.set(key, { wasReady, readyInSiblings });
    }
    this.current = { long: this.#long, livePeers, silentPeers, slices };
    this.notify();
  }
}
