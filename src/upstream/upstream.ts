import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { Clock } from '../base/clock.ts';
import { counter, gauge, type Log, type Metric, type Observable } from '../base/telemetry.ts';
import { readBody } from '../kube/body.ts';
import type { Cluster, CredentialSource } from '../kube/credentials.ts';
import type { ApiRequest, Handler, Link, Stage } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import { ApiServer } from './api-server.ts';
import { Dialer, type Network } from './dialer.ts';
import { ServerLink } from './link.ts';
import { LINK_DEFAULTS, type LinkOptions } from './link-options.ts';
import { NodeLink } from './node-link.ts';
import { resuming } from './resuming.ts';
import { Sender } from './send.ts';
import { tunnel } from './tunnel.ts';

export interface UpstreamOptions extends Network {
  readonly cluster: Cluster;
  readonly credentials: CredentialSource;
  readonly log: Log;
  readonly clock: Clock;
}

export interface UpstreamReport {
  readonly online: boolean;
  /** When `online` last changed, or the start. */
  readonly since: string;
  readonly outages: number;
  readonly servers: readonly { url: string; up: boolean; problem?: string; connections: number }[];
  /** All bytes on the uplink, TLS included. */
  readonly uplink: { received: number; sent: number };
  /** The bodies of answers, as they crossed the uplink. */
  readonly received: readonly { agent: string; resource: string; bytes: number }[];
}

export interface Upstream extends Observable<UpstreamReport> {
  readonly send: Handler;
  /** Online while a server is up. */
  readonly link: Link;
  /** Online while a server is up and the node's credentials are neither missing, expired nor refused. */
  readonly nodeLink: Link;
  /** Keeps watches open across outages and changes of server. */
  readonly resuming: Stage;
  /** Serves a request for `protocol`, its Upgrade header, to the end. Resolves to the status; never rejects. */
  upgrade(request: ApiRequest, protocol: string, client: Duplex, head: Buffer): Promise<number>;
  /** A TCP connection to a server that is up, for a caller that brings its own TLS. The signal ends only the attempt. */
  dialRaw(signal: AbortSignal): Promise<Socket>;
  /** When the server last answered, by its own clock. NaN before it has. */
  answeredAt(): number;
  /** Finds out now whether the link is up, so that the first request need not. */
  start(): void;
  close(): void;
}

/** A client of the cluster's API servers. It opens nothing before the first request. */
export function createUpstream(options: UpstreamOptions, settings: LinkOptions = LINK_DEFAULTS): Upstream {
  const { cluster, log, clock } = options;
  const servers = cluster.servers.map((url) => new ApiServer(new Dialer(url, cluster, options)));
  const link = new ServerLink(servers, settings, log, clock);
  const nodeLink = new NodeLink(link, options.credentials, isNodeRefused);
  const sender = new Sender(link, nodeLink);

  async function isNodeRefused(): Promise<boolean> {
    const { status, body } = await sender.send(ownRequest('GET', '/version', { signal: new AbortController().signal }));
    await readBody(body, 1 << 20);
    return status === 401;
  }

  function report(): UpstreamReport {
    const bytes = servers.map(({ dialer }) => dialer.bytes());
    return {
      online: link.online,
      since: new Date(link.since).toISOString(),
      outages: link.outages,
      servers: link.health.map(({ server: { dialer, dialProblem }, problem }) => ({
        url: dialer.url.origin,
        up: problem === undefined,
        problem: problem ?? (dialProblem && `only open connections work: ${dialProblem}`),
        connections: dialer.connections,
      })),
      uplink: {
        received: bytes.reduce((sum, { received }) => sum + received, 0),
        sent: bytes.reduce((sum, { sent }) => sum + sent, 0),
      },
      received: sender.received.samples().map(({ labels, value }) => ({ ...labels, bytes: value })),
    };
  }

  return {
    send: (request) => sender.send(request),
    link,
    nodeLink,
    resuming: resuming(link, nodeLink, clock),
    dialRaw: (signal) => sender.dialRaw(signal),
    upgrade: (request, protocol, client, head) => tunnel(sender.send(request, protocol), client, head),
    answeredAt: () => Date.parse(String(sender.date)),
    report,
    metrics: () => metricsOf(report(), link.probes),
    start(): void {
      link.start();
      void nodeLink.poll();
    },
    close(): void {
      nodeLink.close();
      link.close();
    },
  };
}

function metricsOf({ online, outages, servers, uplink, received }: UpstreamReport, probes: number): Metric[] {
  return [
    gauge('outpost_link_up', 'Whether any API server can be reached.', +online),
    counter('outpost_link_outages_total', 'Times that the link went down.', outages),
    counter('outpost_link_probes_total', 'Health probes sent.', probes),
    gauge(
      'outpost_upstream_server_up',
      'Whether this API server can be reached.',
      servers.map(({ url, up }) => ({ labels: { server: url }, value: +up })),
    ),
    gauge(
      'outpost_upstream_connections',
      'Connections open to this API server.',
      servers.map(({ url, connections }) => ({ labels: { server: url }, value: connections })),
    ),
    counter(
      'outpost_uplink_bytes_total',
      'Bytes to and from the API servers, TLS included.',
      Object.entries(uplink).map(([direction, value]) => ({ labels: { direction }, value })),
    ),
    counter(
      'outpost_uplink_body_bytes_total',
      'Bytes of answers as they crossed the uplink, compressed where they were.',
      received.map(({ bytes, ...labels }) => ({ labels, value: bytes })),
    ),
  ];
}
