import type { Principal } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Clock } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import type { Handler, Link, Stage } from '../kube/handler.ts';
import type { Store } from '../store/store.ts';
import type { WriteKind } from './kind.ts';

export interface JournalParts {
  /** The writes that are accepted offline. */
  readonly kinds: readonly WriteKind[];
  readonly store: Store;
  readonly principals: Principals;
  /** The cache's two stages, and whose reads it keeps. */
  readonly cache: {
    readonly route: Stage;
    readonly record: Stage;
    selects(principal: Principal, agent: string): boolean;
  };
  /** Where queued writes are delivered. */
  readonly server: Handler;
  readonly link: Link;
  readonly log: Log;
  readonly clock: Clock;
}
