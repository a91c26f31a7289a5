// The callers, and the roles, accounts and tokens that come and go.
import { accountOf } from '../../api/cache/outage.ts';
import type { Client, Hub, Rule } from '../../support/index.ts';
import { resources } from './history.ts';
import { Http2Client } from './http2-client.ts';
import { chance, namesIn, pick } from './requests.ts';

/** One set of credentials. */
export interface Caller {
  /** For the trace. */
  label: string;
  /** The same for all tokens of an account, and another for a new account under its name. */
  principal: string;
  /** To the server, for its verdict. */
  direct: Client;
  /** To the hub, by each port that the caller can use. */
  ports: Client[];
  account?: Account;
}

/** Whose trace it is in: all holders of an account's name share one. */
export const whoIs = ({ account, label }: Caller) => account?.name ?? label;

const READ = ['get', 'list', 'watch'];
const WRITE = ['create', 'update', 'patch', 'delete', 'deletecollection'];
const SUBRESOURCES = ['pods/status', 'pods/eviction', 'services/status'];
const apiGroups = ['', 'discovery.k8s.io'];
const everything = { apiGroups, resources: [...resources, ...SUBRESOURCES], verbs: [...READ, ...WRITE] };
/** The hub may go by the server's last yes to a reader of a shared view for 3 s. One more is for the answer's way. */
const VERDICT_MS = 4000;
/** The server takes a token for valid for this long after it last checked. */
const TOKEN_CACHE_MS = 10_000;

function bearer(hub: Hub, token: string, label: string, principal = label): Caller {
  return {
    label,
    principal,
    direct: hub.cluster.client({ token }),
    ports: [hub.client({ token }), hub.podClient({ token }), new Http2Client(hub.podClient({ token }).options)],
  };
}

/** A service account's name, and all who have had it. */
export class Account {
  /** Its latest tokens, some of which may be a predecessor's. */
  callers: Caller[] = [];
  /** Until then a shared view may still answer what the server has begun to refuse. */
  graceUntil = 0;
  /** Counts the changes to what the server allows it. */
  changes = 0;
  /** It lacks some of the verbs or resources. */
  isLimited = true;
  private generation = 1;
  private tokens = 0;
  private revocations: (() => Promise<void>)[] = [];

  constructor(
    private readonly hub: Hub,
    private readonly namespaces: string[],
    readonly name: string,
  ) {}

  async rotate() {
    const token = await this.hub.cluster.token(this.namespaces[0], this.name);
    const principal = `${this.name}#${this.generation}`;
    const caller = bearer(this.hub, token, `${principal}/token${++this.tokens}`, principal);
    this.callers = [...this.callers.slice(-2), { ...caller, account: this }];
    return `gets token${this.tokens}`;
  }

  /** Half of the successors inherit the roles, which are bound by name. */
  async recreate() {
    await this.hub.cluster.admin.delete(`/api/v1/namespaces/${this.namespaces[0]}/serviceaccounts/${this.name}`);
    this.changed(TOKEN_CACHE_MS);
    this.generation++;
    const roles = chance(2) ? await this.revoke() : 'keeps its roles';
    return `is made anew as #${this.generation}, ${roles}, ${await this.rotate()}`;
  }

  async revoke() {
    for (const revoke of this.revocations.splice(0)) await revoke();
    this.changed();
    this.isLimited = true;
    return 'loses its roles';
  }

  /** In place of its present roles. */
  async grant(all = chance(2)) {
    await this.revoke();
    const limits: Partial<Rule>[] = [
      { verbs: READ },
      { verbs: ['list'] },
      { verbs: ['get', ...WRITE] },
      { verbs: ['list', 'watch', ...WRITE] },
      { resources },
      { resources: resources.filter(() => chance(2)).concat('pods/status') },
      { resourceNames: this.namespaces.map((namespace) => namesIn(namespace)[0]) },
    ];
    const limit = all ? {} : pick(limits);
    const where = pick([undefined, undefined, this.namespaces[0]]);
    const user = accountOf(this.namespaces[0], this.name);
    this.revocations.push(await this.hub.cluster.grant(user, [{ ...everything, ...limit }], where));
    this.isLimited = !all;
    return `now may do all in ${where ?? 'the cluster'}${all ? '' : `, but only ${JSON.stringify(limit)}`}`;
  }

  private changed(serverLagMs = 0) {
    this.changes++;
    this.graceUntil = Math.max(this.graceUntil, performance.now() + serverLagMs + VERDICT_MS);
  }
}

/** Its rights never change. It may not read Secrets. */
export async function nodeCaller(hub: Hub, namespaces: string[]): Promise<Caller> {
  const { cluster, nodeName } = hub;
  const user = `system:node:${nodeName}`;
  await cluster.grant(user, [{ apiGroups, resources: ['endpointslices'] }]);
  await cluster.grant(user, [{ ...everything, resources: ['configmaps', 'services', 'pods'] }], namespaces[0]);
  const direct = cluster.client(await cluster.nodeCertificate(nodeName));
  return { label: 'node', principal: 'node', direct, ports: [hub.client()] };
}

/** Those to whom the server gives nothing, though they resemble the given caller or the node. */
export function strangers(hub: Hub, { direct }: Caller): Caller[] {
  const headers = { 'impersonate-user': 'nobody' };
  const { token } = direct.options;
  const impersonator = {
    direct: direct.with({ headers }),
    ports: [hub.client({ headers }), hub.podClient({ token, headers })],
  };
  return [
    bearer(hub, `${token!.slice(0, -8)}AAAAAAAA`, 'forger'),
    { label: 'anonymous', principal: 'anonymous', direct: hub.cluster.client(), ports: [hub.podClient()] },
    { label: 'impersonator', principal: 'impersonator', ...impersonator },
  ];
}
