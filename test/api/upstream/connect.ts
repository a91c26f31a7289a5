import { once } from 'node:events';
import { createSecureServer, type Http2ServerRequest, type Http2ServerResponse } from 'node:http2';
import type { AddressInfo } from 'node:net';
import { Readable } from 'node:stream';
import { afterAll } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { readBody } from '../../../src/kube/body.ts';
import type { Cluster as ClusterSettings, Credential } from '../../../src/kube/credentials.ts';
import type { ApiRequest, Handler } from '../../../src/kube/handler.ts';
import { type OwnRequestOptions, ownRequest } from '../../../src/kube/own-request.ts';
import { LINK_DEFAULTS, type LinkOptions } from '../../../src/upstream/link-options.ts';
import { createUpstream, type UpstreamOptions } from '../../../src/upstream/upstream.ts';
import { type Cluster, issue, type KeyPair, sharedCluster, startRelay, Watch } from '../../support/index.ts';

const closing: (() => unknown)[] = [];
afterAll(() => Promise.all(closing.map((close) => close())));

export function closeLater<T extends { close(): unknown }>(thing: T) {
  closing.push(() => thing.close());
  return thing;
}

export function recordingLog() {
  const lines: any[] = [];
  const at = (level: string) => (fields: object, message: string) => void lines.push({ level, message, ...fields });
  return { lines, debug() {}, info: at('info'), warn: at('warn'), error: at('error') };
}

type Asking = Partial<OwnRequestOptions> & { method?: string } & Partial<Pick<ApiRequest, 'body' | 'waitForLink'>>;

/** Ways to put requests to a handler. */
export function asking(handle: Handler) {
  const open = (url: string, { method = 'GET', signal = new AbortController().signal, ...rest }: Asking = {}) => {
    const request = ownRequest(method, url, { signal, ...rest });
    return handle({ ...request, body: rest.body ?? request.body, waitForLink: rest.waitForLink });
  };
  const ask = async (url: string, options?: Asking) => {
    const response = await open(url, options);
    const text = (await readBody(response.body, 1 << 30)).toString();
    return { ...response, text, json: () => JSON.parse(text) };
  };
  const watch = async (url: string, options?: Asking) => {
    const leaving = new AbortController();
    const response = await open(`${url}${url.includes('?') ? '&' : '?'}watch=true`, {
      signal: leaving.signal,
      ...options,
    });
    if (response.status !== 200)
      throw new Error(`watch ${url}: ${response.status} ${await readBody(response.body, 1e6)}`);
    const stream = Object.assign(Readable.from(response.body), { headers: response.headers, complete: false });
    const opened = new Watch(stream.on('end', () => Object.assign(stream, { complete: true })) as any);
    return closeLater(Object.assign(opened, { close: () => leaving.abort() }));
  };
  const whoAmI = async (options?: Asking) => {
    const answer = await ask('/apis/authentication.k8s.io/v1/selfsubjectreviews', {
      method: 'POST',
      json: {},
      ...options,
    });
    return answer.json().status.userInfo?.username ?? answer.json().message;
  };
  return { open, ask, watch, whoAmI };
}

export interface ConnectOptions extends Partial<Omit<UpstreamOptions, 'cluster'> & LinkOptions> {
  cluster?: Cluster;
  credential?: Credential;
  tls?: Partial<ClusterSettings>;
}

/** The hub's client with its resuming stage. It is the administrator unless given a credential. */
export function connect(
  urls: string[],
  { cluster = sharedCluster(), credential, tls, ...options }: ConnectOptions = {},
) {
  const log = recordingLog();
  const { cert, key } = cluster.admin.options;
  const own = credential ?? { cert, key };
  const upstream = createUpstream(
    {
      cluster: { servers: urls.map((url) => new URL(url)), ca: cluster.ca, ...tls },
      credentials: { current: () => own, rejected() {} },
      log,
      clock: SYSTEM_CLOCK,
      env: {},
      ...options,
    },
    { ...LINK_DEFAULTS, ...options },
  );
  const probes = () => upstream.metrics().find(({ name }) => name === 'outpost_link_probes_total')!.samples[0].value;
  return { ...closeLater(upstream), ...asking(upstream.resuming(upstream.send)), log, probes };
}

/** The same, over an uplink that can fail. */
export async function connectByRelay(options: ConnectOptions & { target?: string } = {}) {
  const relay = closeLater(await startRelay(options.target ?? (options.cluster ?? sharedCluster()).url));
  return { relay, ...connect([relay.url], options) };
}

/** A server with a certificate of the cluster's, for the faults that a real one will not produce on demand. */
export async function startImpostor(
  serve: (request: Http2ServerRequest, response: Http2ServerResponse) => unknown,
  { authority = sharedCluster().authority, ...options }: { authority?: KeyPair; [tlsOption: string]: unknown } = {},
) {
  const identity = await issue(authority, 'impostor', { hosts: ['127.0.0.1'] });
  const requests: Http2ServerRequest[] = [];
  const server = createSecureServer({ ...identity, allowHTTP1: true, ...options }, (request, response) => {
    requests.push(request);
    if (request.url === '/readyz' && !options.servesProbes) response.end();
    else serve(request, response);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  closeLater({ close: () => void server.close() });
  return { server, requests, url: `https://127.0.0.1:${(server.address() as AddressInfo).port}` };
}
