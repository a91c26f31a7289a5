/** Where the API servers are, and how to tell them from impostors. */
export interface Cluster {
  readonly servers: readonly URL[];
  /** PEM. Absent means the system's roots, and "" that it is not known yet. It is read for each new connection. */
  readonly ca?: string;
  readonly serverName?: string;
  readonly insecureSkipVerify?: boolean;
  readonly proxyUrl?: string;
}

export interface Credential {
  /** PEM, with `key`. */
  readonly cert?: string;
  readonly key?: string;
  readonly token?: string;
}

/** The credentials of the process itself, which change as files rotate and plugins run. */
export interface CredentialSource {
  /** The same object until they change. Throws an `UnreachableError` while there are none that can work. */
  current(): Credential | Promise<Credential>;
  /** The server answered 401 to this one, at `serverTime` by its own clock. */
  rejected(credential: Credential, serverTime: number): void;
}

/** As client-go does, takes a bare `host:port` for HTTPS. A path is a prefix of every request's. */
export function serverUrl(text: string): URL | undefined {
  const url = URL.parse(text.includes('://') ? text : `https://${text}`);
  return url?.protocol === 'https:' ? url : undefined;
}

export function isBootstrapToken(text: string): boolean {
  return /^[a-z0-9]{6}\.[a-z0-9]{16}$/.test(text);
}
