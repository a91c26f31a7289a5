import type { RehearsedRequest } from './rehearsal.ts';

const CREATE = 'create leases.coordination.k8s.io';

/** Leaves out a client's part in elections. The create of a Lease names none, and is made only once. */
export function besidesElections(outcomes: readonly RehearsedRequest[]): readonly RehearsedRequest[] {
  if (!outcomes.some(({ lease }) => lease)) return outcomes;
  return outcomes.filter(({ lease, kind }) => !lease && kind !== CREATE);
}

/**
 * What an outage would do to an application's elections. `handed` are the hub's `--offline-leases`. `used` are the Leases
 * of all applications: the flag replaces its earlier value, so each fix has to name them all.
 */
export function electionProblems(
  outcomes: readonly RehearsedRequest[],
  handed: readonly string[],
  used: readonly string[],
): { why: string; fix: string }[] {
  return [...new Set(outcomes.flatMap(({ lease }) => lease ?? []))].flatMap((lease) => {
    const why = `it elects a leader with the Lease ${lease}, and a leader exits 10 s into an outage`;
    if (!handed.includes(lease)) {
      const command = `outpost install --offline-leases=${[...new Set([...handed, ...used])].join(',')}`;
      const risk = 'leave out a Lease that must never have two leaders (docs/leader-election.md)';
      return [{ why, fix: `to keep it leading, run \`${command}\`; ${risk}` }];
    }
    const refused = outcomes.some((it) => it.lease === lease && it.refused);
    const fix = 'with the link up, see that it may get and update that Lease, and have it ask again';
    return refused ? [{ why: `${why} unless the hub has seen the server allow it that Lease`, fix }] : [];
  });
}
