import type { Node, Pod } from 'kubernetes-types/core/v1.d.ts';

/** What the cache would give a kubelet that started offline now. A list that it would refuse is undefined. */
export interface Survey {
  readonly node: Node | undefined;
  readonly hasServices: boolean;
  /** The ClusterIP of the Service `kubernetes`, as the cluster has it. */
  readonly apiService?: { readonly host: string; readonly port: number } | undefined;
  /** `uncached` names what the pod needs and would not get: `secrets/tls`, `a token`. */
  readonly pods: readonly { readonly pod: Pod; readonly uncached: readonly string[] }[] | undefined;
}
