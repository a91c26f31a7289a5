import { createServer, type IncomingMessage, type Server, type ServerResponse } from 'node:http';
import type { HostPort } from '../base/net.ts';
import type { Metric } from '../base/telemetry.ts';
import { splitUrl } from '../kube/request.ts';
import { namesThisMachine } from './head.ts';
import { listen } from './listen.ts';
import { formatMetrics, type Histogram } from './metrics.ts';

const MAX_CONNECTIONS = 128;

export interface AdminPages {
  /** Why the process cannot do its job yet, or undefined once it can. */
  notReady(): string | undefined;
  metrics(): (Metric | Histogram)[];
  status?(): object;
  /** Endpoints that check their callers themselves. True where it has taken the request. */
  guarded?(request: IncomingMessage, response: ServerResponse): boolean;
}

/** Health, metrics and status. They need no credentials, so none of them holds object data. */
export async function serveAdmin({ host, port }: HostPort, pages: AdminPages): Promise<Server> {
  const server = createServer({ requestTimeout: 10_000, headersTimeout: 10_000 }, async (request, response) => {
    if (pages.guarded?.(request, response)) return;
    const [code, text, type = 'text/plain'] = await answer(request, pages).catch(
      (error): Answer => [500, `${error}\n`],
    );
    response.writeHead(code, { 'content-type': `${type}; charset=utf-8`, 'x-content-type-options': 'nosniff' });
    response.end(text);
  });
  server.maxConnections = MAX_CONNECTIONS;
  await listen(server, host, port, '--bind-address, --serve-port');
  return server;
}

type Answer = [code: number, text: string, type?: string];

async function answer({ method, url = '', headers }: IncomingMessage, pages: AdminPages): Promise<Answer> {
  if (method !== 'GET' && method !== 'HEAD') return [405, 'only GET is allowed\n'];
  const [path] = splitUrl(url);
  if (path === '/v1/healthz') return [200, 'OK'];
  const notReady = pages.notReady();
  if (path === '/v1/readyz') return notReady ? [503, `${notReady}\n`] : [200, 'OK'];
  if (path === '/metrics') return [200, await formatMetrics(pages.metrics()), 'text/plain; version=0.0.4'];
  if (path !== '/v1/status' || !pages.status) return [404, 'try /v1/healthz, /v1/readyz or /metrics\n'];
  if (!namesThisMachine(headers.host ?? '')) return [403, 'ask by IP address or as localhost\n'];
  return notReady ? [503, `${notReady}\n`] : [200, `${JSON.stringify(pages.status())}\n`, 'application/json'];
}
