import { crc32 } from 'node:zlib';
import type { Clock } from '../base/clock.ts';
import { Notifier } from '../base/notifier.ts';
import type { Outage, SliceFacts } from '../filtering/api.ts';
import type { Link } from '../kube/handler.ts';
import { type EndpointSlice, endpointId, isReady, keyOf, SERVICE_NAME_LABEL } from '../kube/objects.ts';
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
  readonly checksum: number;
  /** Equal for the slices of one Service, address family and set of ports. */
  readonly group: string;
  readonly readyNodes: ReadonlySet<string>;
  readonly wasReady: readonly string[];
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
    const [version, checksum] = [object.meta.resourceVersion, crc32(object.bytes)];
    if (seen && (seen.checksum === checksum || compareVersions(version, seen.version) < 0)) return;
    const { addressType, ports, endpoints } = sliceFields.read(object);
    const ready = (endpoints ?? []).filter(isReady);
    const ids = ready.map(endpointId);
    // A slice that first passes with the link up has nothing from before the outage.
    const wasReady = seen?.wasReady ?? this.#held.get(key) ?? (this.#link.online ? [] : ids);
    if (!this.#held.has(key) && wasReady.some((id) => !ids.includes(id))) this.#held.set(key, wasReady);
    const portNames = (ports ?? []).map(({ name }) => name).sort();
    const group = JSON.stringify([object.namespace, object.label(SERVICE_NAME_LABEL) ?? key, addressType, portNames]);
    const readyNodes = new Set(ready.map(({ nodeName = '' }) => nodeName));
    this.#slices.set(key, { version, checksum, group, readyNodes, wasReady });
    this.#publishing ??= setTimeout(() => this.#publish(), PUBLISH_MS);
  }

  gone(object: RawObject): void {
    this.#held.delete(keyOf(object.meta));
    if (this.#slices.delete(keyOf(object.meta))) this.#publishing ??= setTimeout(() => this.#publish(), PUBLISH_MS);
  }

  /** A few seconds of link change nothing: the outage is over only once the link has been steady. */
  #follow(booting: boolean): void {
    const lengthen = (): void => {
      this.#long = true;
      this.#publish();
    };
    clearTimeout(this.#timer);
    if (this.#link.online) this.#timer = setTimeout(() => this.#end(), STEADY_MS).unref();
    else if (booting) this.#long = true;
    else this.#timer = setTimeout(lengthen, LONG_MS).unref();
    this.#publish();
  }

  #end(): void {
    clearTimeout(this.#publishing);
    this.#publishing = undefined;
    this.#held.clear();
    this.#slices.clear();
    this.#long = false;
    this.current = undefined;
    this.notify();
  }

  #publish(): void {
    clearTimeout(this.#publishing);
    this.#publishing = undefined;
    const { livePeers, silentPeers } = this.#peers;
    const isOfSite = (node: string): boolean => node === this.#nodeName || livePeers.has(node) || silentPeers.has(node);
    /** For each group: by node, how many of its slices have a ready endpoint there. */
    const groups = new Map<string, Map<string, number>>();
    const seen = [...this.#slices].map(([key, { group, readyNodes, wasReady }]) => {
      const nodes = new Set([...readyNodes].map((node) => (isOfSite(node) ? node : '')));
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
