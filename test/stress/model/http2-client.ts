import type { IncomingMessage } from 'node:http';
import { type ClientHttp2Session, connect } from 'node:http2';
import { Client, type RequestOptions } from '../../support/index.ts';

/** As client-go speaks to the HTTPS port: every request on one connection. */
export class Http2Client extends Client {
  private session?: ClientHttp2Session;

  override async open(path: string, { method = 'GET', accept, headers, body }: RequestOptions = {}) {
    const { url, ca, token } = this.options;
    if (!this.session || this.session.closed || this.session.destroyed) {
      this.session = connect(url, { ca, maxSendHeaderBlockLength: 2 ** 20 }).on('error', () => {});
    }
    const { connection: _connection, ...rest } = headers ?? {};
    const all = { accept, authorization: `Bearer ${token}`, 'content-type': 'application/json', ...rest };
    const stream = this.session.request({ ':path': path, ':method': method, ...all }, { endStream: !body });
    if (body) stream.end(typeof body === 'string' ? body : JSON.stringify(body));
    return new Promise<IncomingMessage>((resolve, reject) => {
      stream.on('error', reject).on('close', () => reject(new Error('the stream was closed')));
      stream.on('response', (head) =>
        resolve(Object.assign(stream, { statusCode: head[':status'], headers: head }) as any),
      );
    });
  }
}
