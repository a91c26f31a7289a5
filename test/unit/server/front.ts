import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { openLocalCa } from '../../../src/host/pki/local-ca.ts';
import { readBody } from '../../../src/kube/body.ts';
import type { ApiRequest, Handler } from '../../../src/kube/handler.ts';
import { type Backend, Listeners, type ListenersOptions } from '../../../src/server/listeners.ts';
import { Client, freePort, tempDir } from '../../support/index.ts';

export function recordingLog() {
  const lines: string[] = [];
  const keep = (fields: object, message: string) => void lines.push(`${message} ${JSON.stringify(fields)}`);
  return { lines, debug: keep, info: keep, warn: keep, error: keep };
}

const local = await openLocalCa(tempDir('pki'), ['127.0.0.1', '::1'], recordingLog());

/** Answers with what the stages would have been given. */
export const echo: Handler = async ({ caller, headers, impersonating, agent, body }) => {
  const bytes = (await readBody(body, Number.POSITIVE_INFINITY)).length;
  return {
    status: 200,
    headers: {},
    body: Buffer.from(JSON.stringify({ caller, headers, impersonating, agent, bytes })),
  };
};

/** The listeners in this process, over a handler of the test's own. */
export async function startFront(options: Partial<ListenersOptions & Backend> = {}) {
  const [proxyPort, proxySecurePort, log] = [await freePort(), await freePort(), recordingLog()];
  const seen: ApiRequest[] = [];
  const listeners = new Listeners(
    {
      proxyPort,
      proxySecurePort,
      secureAddresses: ['127.0.0.1'],
      trustedExecutables: [process.execPath, 'curl'],
      log,
      clock: SYSTEM_CLOCK,
      logRequests: false,
      ...options,
    },
    {
      certificate: () => local.serving,
      tunnel: async ({ caller }, _protocol, client) => {
        client.end(`HTTP/1.1 101 Switching Protocols\r\n\r\n${caller.kind}`);
        return 101;
      },
      ...options,
      handle: (request) => {
        seen.push(request);
        return (options.handle ?? echo)(request);
      },
    },
  );
  await listeners.listen();
  const [url, secureUrl] = [`http://127.0.0.1:${proxyPort}`, `https://127.0.0.1:${proxySecurePort}`];
  return {
    listeners,
    log,
    seen,
    url,
    secureUrl,
    proxyPort,
    proxySecurePort,
    ca: local.ca,
    plain: new Client({ url }),
    secure: new Client({ url: secureUrl, ca: local.ca }),
    /** Sends these lines as a request's head on the plain port, and returns all that comes back. */
    raw(...lines: string[]) {
      const socket = connect(proxyPort, '127.0.0.1');
      socket.write([...lines, '', ''].join('\r\n'));
      return text(socket);
    },
  };
}

export type Front = Awaited<ReturnType<typeof startFront>>;
