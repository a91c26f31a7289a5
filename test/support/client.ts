import http, { type IncomingMessage, type OutgoingHttpHeaders } from 'node:http';
import https from 'node:https';
import { buffer } from 'node:stream/consumers';
import { Watch } from './watch.ts';

export const protobuf = 'application/vnd.kubernetes.protobuf';

export interface Credentials {
  token?: string;
  cert?: string;
  key?: string;
}

export interface ClientOptions extends Credentials {
  url: string;
  ca?: string;
  /** The User-Agent. */
  agent?: string;
  accept?: string;
  headers?: OutgoingHttpHeaders;
}

export interface RequestOptions {
  method?: string;
  accept?: string;
  headers?: OutgoingHttpHeaders;
  /** Anything but bytes or text is sent as JSON. */
  body?: unknown;
  signal?: AbortSignal;
}

/** The path of the collection that an object belongs to. */
export function collectionOf({ apiVersion, kind, metadata }: any) {
  const singular = kind.toLowerCase();
  const plural = kind === 'Endpoints' ? singular : `${singular.replace(/s$/, 'se').replace(/y$/, 'ie')}s`;
  const namespace = metadata?.namespace ? `/namespaces/${metadata.namespace}` : '';
  return `${apiVersion === 'v1' ? '/api' : '/apis'}/${apiVersion}${namespace}/${plural}`;
}

/** Takes an object, or a path as it is. */
export function pathOf(target: any): string {
  return typeof target === 'string' ? target : `${collectionOf(target)}/${target.metadata.name}`;
}

/** A client of the API that shares no code with the hub. Paths go out exactly as written. */
export class Client {
  private readonly pool: http.Agent;

  constructor(readonly options: ClientOptions) {
    const { url, ca, cert, key } = options;
    this.pool = new (url.startsWith('https:') ? https : http).Agent({ keepAlive: true, timeout: 4000, ca, cert, key });
  }

  with(options: Partial<ClientOptions>) {
    return new Client({ ...this.options, ...options });
  }

  /** Resolves at the headers, with the body unread. */
  open(path: string, { method, accept, headers, body, signal }: RequestOptions = {}) {
    const { url, token, agent = 'outpost-test' } = this.options;
    const bytes = typeof body === 'string' || ArrayBuffer.isView(body) ? body : JSON.stringify(body);
    const all = {
      'user-agent': agent,
      accept: accept ?? this.options.accept ?? 'application/json',
      ...(token && { authorization: `Bearer ${token}` }),
      ...(body !== undefined && { 'content-type': 'application/json' }),
      ...this.options.headers,
      ...headers,
      ...(bytes !== undefined && { 'content-length': Buffer.byteLength(bytes as string) }),
    };
    return new Promise<IncomingMessage>((resolve, reject) => {
      const request = http.request(url, { path, method, headers: all, agent: this.pool, signal }, resolve);
      request.on('error', reject).end(bytes);
    });
  }

  /** The whole answer as it came, whatever its status. */
  async request(path: string, options?: RequestOptions) {
    const response = await this.open(path, options);
    const body = await buffer(response);
    return {
      status: response.statusCode!,
      headers: response.headers,
      body,
      get text() {
        return body.toString();
      },
      json: (): any => JSON.parse(body.toString()),
    };
  }

  /** The parsed answer. Anything but success throws an error that has the `status`. */
  async json(path: string, options: RequestOptions = {}) {
    const { status, text } = await this.request(path, { accept: 'application/json', ...options });
    if (status >= 300) throw failure(`${options.method ?? 'GET'} ${path}`, status, text);
    return JSON.parse(text);
  }

  get(target: string | object) {
    return this.json(pathOf(target));
  }

  async list(path: string): Promise<any[]> {
    return (await this.json(path)).items;
  }

  create(object: object, path = collectionOf(object)) {
    return this.json(path, { method: 'POST', body: object });
  }

  /** Several at a time, for bulk. The results are in the objects' order. */
  async createAll(objects: object[]) {
    const created: any[] = [];
    const queue = objects.entries();
    const work = async () => {
      for (const [index, object] of queue) created[index] = await this.create(object);
    };
    await Promise.all(Array.from({ length: 8 }, work));
    return created;
  }

  /** Creates or updates, by server-side apply. */
  apply(object: object) {
    return this.patch(`${pathOf(object)}?fieldManager=outpost-test&force=true`, object, 'apply-patch+yaml');
  }

  update(object: object, path = pathOf(object)) {
    return this.json(path, { method: 'PUT', body: object });
  }

  patch(target: string | object, body: object, type = 'merge-patch+json') {
    return this.json(pathOf(target), { method: 'PATCH', body, headers: { 'content-type': `application/${type}` } });
  }

  /** At once, with no grace period. */
  delete(target: string | object) {
    return this.json(pathOf(target), { method: 'DELETE', body: { gracePeriodSeconds: 0 } });
  }

  /** Adds `watch=true` to the path. Anything but 200 throws an error that has the `status`. */
  async watch(path: string, options?: RequestOptions) {
    const response = await this.open(`${path}${path.includes('?') ? '&' : '?'}watch=true`, options);
    if (response.statusCode === 200) return new Watch(response);
    throw failure(`watch ${path}`, response.statusCode!, (await buffer(response)).toString());
  }

  close() {
    this.pool.destroy();
  }
}

function failure(what: string, status: number, text: string) {
  return Object.assign(new Error(`${what}: ${status} ${text}`), { status });
}
