import { once } from 'node:events';
import { request } from 'node:http';
import { BlockList, isIP, type Socket } from 'node:net';
import { urlToHttpOptions } from 'node:url';
import { addressOf, type HostPort } from '../base/net.ts';
import { SettingError } from '../base/setting-error.ts';

/** The proxy that kubelet would use for this server: the kubeconfig's, else by `HTTPS_PROXY` and `NO_PROXY`. */
export function proxyFor(server: URL, configured: string | undefined, env: NodeJS.ProcessEnv): URL | undefined {
  const exceptions = `localhost,127.0.0.0/8,::1,${env.NO_PROXY || env.no_proxy || ''}`.toLowerCase().split(',');
  const direct = exceptions.some((entry) => covers(entry.trim(), addressOf(server)));
  const text = configured || (direct ? '' : env.HTTPS_PROXY || env.https_proxy);
  if (!text) return undefined;
  const proxy = URL.parse(text.includes('://') ? text : `http://${text}`);
  if (proxy?.protocol === 'http:' || proxy?.protocol === 'https:') return proxy;
  // The value is left out, since it may hold a password.
  throw new SettingError(
    `${configured ? "the kubeconfig's proxy-url" : 'HTTPS_PROXY'} is not an http:// or https:// URL`,
  );
}

/** One entry of `NO_PROXY`: `*`, a network, or an address or domain with an optional port. */
function covers(entry: string, { host, port }: HostPort): boolean {
  if (entry === '*') return true;
  const [, name = entry, onlyPort] = /^\[(.+)\](?::(\d+))?$/.exec(entry) ?? /^([^:]+):(\d+)$/.exec(entry) ?? [];
  if (name === '' || (onlyPort && Number(onlyPort) !== port)) return false;
  const [network = '', prefix] = name.split('/');
  const version = isIP(network);
  if (!version) {
    const domain = name.replace(/^\*\./, '.');
    return domain.startsWith('.') ? host.endsWith(domain) : host === domain || host.endsWith(`.${domain}`);
  }
  const [family, width] = version === 4 ? (['ipv4', 32] as const) : (['ipv6', 128] as const);
  if (isIP(host) !== version || (prefix !== undefined && !(/^\d+$/.test(prefix) && +prefix <= width))) return false;
  const range = new BlockList();
  range.addSubnet(network, Number(prefix ?? width), family);
  return range.check(host, family);
}

/** Turns a connection to the proxy into one to the server. */
export async function connectThrough(socket: Socket, proxy: URL, server: URL): Promise<void> {
  const path = `${server.hostname}:${addressOf(server).port}`;
  const { auth } = urlToHttpOptions(proxy);
  const headers = {
    host: path,
    ...(auth && { 'proxy-authorization': `Basic ${Buffer.from(auth).toString('base64')}` }),
  };
  const asking = request({ method: 'CONNECT', path, headers, createConnection: () => socket }).end();
  const [{ statusCode }] = await once(asking, 'connect');
  if (statusCode !== 200) throw new Error(`the proxy ${proxy.host} answered ${statusCode}`);
}
