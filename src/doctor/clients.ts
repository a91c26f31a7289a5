import { uptime } from 'node:os';
import { basename } from 'node:path';
import { type HostPort, hostPort } from '../base/net.ts';
import { CACHE_ANNOTATION } from '../cache/policy.ts';
import { SETTINGS_FILE } from '../install/layout.ts';
import type { Pod } from '../kube/objects.ts';
import { besidesElections, electionProblems } from './elections.ts';
import { shipped, someOf } from './finding.ts';
import type { Detour, Sights } from './look.ts';
import type { Program } from './programs.ts';
import type { RehearsedRequest } from './rehearsal.ts';
import { type Role, roleOf } from './roles.ts';

/** Why a client would be without the API after an offline reboot. With a role, the reboot fails. */
export interface ClientProblem {
  readonly client: string;
  readonly role: Role | undefined;
  /** `bypass`: it does not get to the hub's cache. `refused`: it does, and would get a 503. */
  readonly reason: 'bypass' | 'refused';
  readonly why: string;
  readonly fix: string;
}

/** A client that reached the hub, and was relayed to the server or could not use it. */
export interface TurnedAway {
  readonly address: string;
  readonly podUid?: string;
  readonly pid?: number;
  readonly executable?: string;
  readonly why: string;
  /** Its relayed connections. */
  readonly open: number;
  /** Of its last connection, in seconds since the boot. */
  readonly at: number;
}

/** What the running hub knows, and what doctor has found out before. */
export interface Circumstances {
  readonly hub: HostPort;
  /** Absent while the hub is stopped: then nobody's silence means anything. */
  readonly cachedAgents?: readonly string[];
  readonly unserved?: readonly TurnedAway[];
  /** The running hub's `--offline-leases`. */
  readonly offlineLeases?: readonly string[];
  /** The UIDs of the pods that would be given another API address if they started now. */
  readonly outdated?: ReadonlySet<string | undefined>;
}

type Actor = Pick<Program, 'name' | 'role' | 'pod'>;
type Cause = Pick<ClientProblem, 'reason' | 'why' | 'fix'>;

/** For how long a client is reported that cannot be told from one that has gone. */
const RECENT_SECONDS = 600;
const RESTART_OUTDATED = 'with the link up, run `outpost install --restart-pods`';
const USE_HUB = "have it use $KUBERNETES_SERVICE_HOST and _PORT, with its pod's token and every certificate in ca.crt";

export function judgeClients(known: readonly Program[], sights: Sights, around: Circumstances): ClientProblem[] {
  /** A daemon with a token from a file shows twice: as its processes, and as that token's holder. */
  const hasAsked = (role: Role | undefined): boolean => known.some((it) => it.user && it.role === role);
  const problem = ({ name, role }: Actor, cause: Cause): ClientProblem => ({ client: name, role, ...cause });
  const { unserved = [], offlineLeases = [] } = around;
  const leases = known.flatMap(({ role, outcomes }) => (role ? [] : outcomes.flatMap(({ lease }) => lease ?? [])));

  const ofKnown = known.flatMap((program) => {
    const { mustAsk, processes, outcomes, startedAt, role } = program;
    const detour = sights.detours.find(({ process }) => processes.includes(process));
    const flow = sights.flows.find(({ from }) => isAt(from, program.pod));
    // One that has been answered since has got over it.
    const lasts = ({ open, at }: TurnedAway): boolean =>
      open > 0 || (at >= startedAt && !outcomes.some((outcome) => mustAsk || outcome.at > at));
    const relayed = unserved.find((client) => isOf(client, program) && lasts(client));
    const silent = around.cachedAgents && mustAsk && processes[0] && !outcomes[0] && !hasAsked(role);
    const elections = role ? [] : electionProblems(outcomes, offlineLeases, leases);
    let causes = [...ofRefusals(program, around), ...elections.map((it): Cause => ({ reason: 'refused', ...it }))];
    if (detour) causes = [ofDetour(program, detour, around)];
    else if (flow) causes = [ofDetour(program, { kind: 'direct', to: flow.to }, around)];
    else if (relayed) causes = [bypassing(program, around, relayed.why)];
    else if (silent) causes = [bypassing(program, around, 'the hub has answered nothing for it since it started')];
    return causes.map((cause) => problem(program, cause));
  });

  const ofStrangers = unserved
    .filter((client) => !client.podUid && !known.some((program) => isOf(client, program)))
    .flatMap(({ executable, address, why, open, at }) => {
      const role = roleOf(undefined, executable ? [basename(executable)] : []);
      const stranger = { name: executable ? `the program ${executable}` : `a client at ${address}`, role };
      const lasts = open > 0 || (role ? !hasAsked(role) : at > uptime() - RECENT_SECONDS);
      return lasts ? [problem(stranger, bypassing(stranger, around, why))] : [];
    });

  const ofFiles = (hasAsked('the network plugin') ? [] : sights.pluginFiles).map((name) => {
    const fix = `restart the pod that writes it: ${RESTART_OUTDATED}; or make its server https://${hostPort(around.hub)}`;
    return problem(
      { name, role: 'the network plugin' },
      { reason: 'bypass', why: 'it names the API server, not the hub', fix },
    );
  });
  return [...ofKnown, ...ofStrangers, ...ofFiles];
}

function isOf({ podUid, pid, address }: TurnedAway, { processes, pod }: Program): boolean {
  if (processes.some((it) => it.pid === pid || (podUid && it.podUid === podUid))) return true;
  return !podUid && isAt(address, pod);
}

function isAt(address: string, pod: Pod | undefined): boolean {
  return !pod?.spec?.hostNetwork && (pod?.status?.podIPs ?? []).some(({ ip }) => ip === address);
}

function ofDetour(program: Program, { kind, to }: Omit<Detour, 'process'>, around: Circumstances): Cause {
  if (kind === 'direct') return bypassing(program, around, `it talks to ${hostPort(to)}, past the hub`);
  if (kind === 'proxy') {
    const why = `its HTTPS_PROXY sends what is meant for the hub to ${hostPort(to)}`;
    return bypassing(program, around, why, `add ${around.hub.host} to NO_PROXY where its HTTPS_PROXY is set`);
  }
  const policy = shipped('networkpolicy.yaml');
  const fix = `let it through the firewall; for a NetworkPolicy, run \`${kubectlIn(program.pod)} apply -f ${policy}\``;
  return { reason: 'bypass', why: `its connections to the hub at ${hostPort(to)} get no answer`, fix };
}

function bypassing({ role, pod }: Actor, { hub, outdated }: Circumstances, why: string, remedy?: string): Cause {
  let fix =
    remedy ?? (pod ? USE_HUB : `point it at https://${hostPort(hub)} with a token, unless it can do without the API`);
  if (role === 'kube-proxy' && !remedy) fix = "remove its --master, and give it no kubeconfig but its ConfigMap's";
  if (role === 'kubelet') fix = 'run `outpost install`, and see that trusted-executables names it';
  else if (pod && !outdated) fix = `if it is older than the hub: ${RESTART_OUTDATED}; otherwise ${fix}`;
  else if (pod && outdated?.has(pod.metadata?.uid)) fix = RESTART_OUTDATED;
  return { reason: 'bypass', why, fix };
}

function ofRefusals(program: Program, around: Circumstances): Cause[] {
  const refused = (program.role ? program.outcomes : besidesElections(program.outcomes)).filter((it) => it.refused);
  const [reads, writes] = [refused.filter(({ write }) => !write), refused.filter(({ write }) => write)];
  const cause = (outcomes: RehearsedRequest[], fix: string): Cause => {
    const kinds = someOf([...new Set(outcomes.map(({ kind }) => kind))]);
    return { reason: 'refused', why: `the hub would refuse to ${kinds}`, fix };
  };
  return [
    ...(reads.length > 0 ? [cause(reads, fixForReads(program, reads, around))] : []),
    // The plugins that cannot start without their writes are known by name. The other daemons carry on.
    ...(writes.length > 0 && !program.role
      ? [cause(writes, 'this write fails offline: see that it outlives a 503')]
      : []),
  ];
}

function fixForReads(
  { role, pod, user }: Program,
  reads: RehearsedRequest[],
  { cachedAgents = [] }: Circumstances,
): string {
  if (role === 'kubelet') return 'with the link up, run `systemctl restart kubelet`';
  const has = (entry: string): boolean => cachedAgents.includes(entry);
  const uncached = reads.find(({ agent }) => !has(agent) && (!has('*') || has(`-${agent}`)));
  if (!uncached || pod?.metadata?.annotations?.[CACHE_ANNOTATION] === 'true') {
    const workload = pod && workloadOf(pod);
    return `with the link up, have it ask again${workload ? `: run \`${kubectlIn(pod)} delete pod ${pod.metadata?.name}\`` : ''}`;
  }
  if (!pod) {
    const account = /^system:serviceaccount:(.+):(.+)$/.exec(user ?? '');
    const entry = account
      ? `${account[1]}/${account[2]} to cache-service-accounts`
      : `${uncached.agent} to cache-agents`;
    return `add ${entry} in ${SETTINGS_FILE}, run \`outpost install\`, and have it ask again`;
  }
  const workload = workloadOf(pod);
  const patch = JSON.stringify({ spec: { template: { metadata: { annotations: { [CACHE_ANNOTATION]: 'true' } } } } });
  return workload
    ? `run \`${kubectlIn(pod)} patch ${workload} -p '${patch}'\`, which replaces its pods`
    : `run \`${kubectlIn(pod)} annotate pod ${pod.metadata?.name} --overwrite ${CACHE_ANNOTATION}=true\`, and have it ask again`;
}

/** `deployment/till`. An owner's name is the pod's author's text, and must not become shell code. */
function workloadOf({ metadata }: Pod): string | undefined {
  const { kind, name = '' } = metadata?.ownerReferences?.find(({ controller }) => controller) ?? {};
  const hash = metadata?.labels?.['pod-template-hash'];
  if (!/^[a-z\d.-]+$/.test(name)) return undefined;
  if (kind === 'ReplicaSet' && name.endsWith(`-${hash}`)) return `deployment/${name.slice(0, name.lastIndexOf('-'))}`;
  return kind === 'DaemonSet' || kind === 'StatefulSet' ? `${kind.toLowerCase()}/${name}` : undefined;
}

function kubectlIn(pod: Pod | undefined): string {
  return pod ? `kubectl -n ${pod.metadata?.namespace}` : 'kubectl';
}
