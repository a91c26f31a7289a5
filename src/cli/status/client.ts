import { get, type IncomingMessage } from 'node:http';
import { text } from 'node:stream/consumers';
import { hostPort } from '../../base/net.ts';
import type { HubStatus } from '../../hub.ts';

const TIMEOUT_MS = 5000;

/** Asks the hub on this machine. Rejects, saying why, where none runs or it is not ready. */
export async function fetchStatus(settings: { bindAddress: string; servePort: number }): Promise<HubStatus> {
  const { bindAddress, servePort } = settings;
  const where = hostPort({
    host: ['0.0.0.0', '::'].includes(bindAddress) ? '127.0.0.1' : bindAddress,
    port: servePort,
  });
  const options = { agent: false, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const response = await new Promise<IncomingMessage>((resolve, reject) => {
    get(`http://${where}/v1/status`, options, resolve).on('error', (error: NodeJS.ErrnoException) => {
      const why = error.code === 'ECONNREFUSED' ? 'is it running, and is that its --serve-port?' : error.message;
      reject(new Error(`no hub answers on ${where}: ${why}`));
    });
  });
  const body = await text(response);
  if (response.statusCode === 200) return JSON.parse(body);
  if (response.statusCode === 503) throw new Error(`the hub on ${where} is not ready: ${body.trim()}`);
  throw new Error(`what answers on ${where} is not the hub: /v1/status gave ${response.statusCode}`);
}
