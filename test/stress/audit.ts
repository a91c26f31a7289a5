import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { tempDir } from '../support/index.ts';

/** Has an API server log how long it takes over each renewal of a Lease. */
export function auditRenewals() {
  const dir = tempDir();
  const [policy, log] = [join(dir, 'policy.json'), join(dir, 'audit.log')];
  const resources = [{ group: 'coordination.k8s.io', resources: ['leases'] }];
  const rules = [{ level: 'Metadata', verbs: ['update'], resources, omitStages: ['RequestReceived'] }];
  writeFileSync(policy, JSON.stringify({ apiVersion: 'audit.k8s.io/v1', kind: 'Policy', rules }));
  return {
    apiServerFlags: { 'audit-policy-file': policy, 'audit-log-path': log },
    /** Milliseconds, by Audit-ID. */
    serverTimes() {
      const events = readFileSync(log, 'utf8')
        .split('\n')
        .slice(0, -1)
        .map((line) => JSON.parse(line));
      return new Map<string, number>(
        events.map((it) => [it.auditID, Date.parse(it.stageTimestamp) - Date.parse(it.requestReceivedTimestamp)]),
      );
    },
  };
}
