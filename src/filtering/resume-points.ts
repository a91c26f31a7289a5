import type { ApiRequest } from '../kube/handler.ts';
import { compareVersions } from '../kube/query.ts';
import { dropOldest, type Tables } from '../store/table.ts';
import { fingerprintOf } from './chain.ts';

/** The client may have been at either of two places, so it has to list again. */
export const AMBIGUOUS = 'ambiguous';

/** A version that a correction carried, and where the client really was then. */
type Point = readonly [carried: string, position: string];

const MAX_WATCHES = 256;
/** Past these, a client that is cut gets old events again, and loses none. */
const MAX_POINTS = 100;

/**
 * A correction ends with the object's own resourceVersion, which is older than the watch's. A client whose last event
 * that was asks to resume from there, and would get old events again. This remembers where it really was.
 */
export class ResumePoints {
  /** By caller and query. */
  readonly #points: Map<string, readonly Point[]>;
  /** The watches that they are about. While one is open, a request like it comes from another client. */
  readonly #watches = new Map<string, AbortSignal>();

  constructor(tables: Tables) {
    this.#points = tables.table('resume-points');
  }

  /** The watch began after `start`, had brought its client to `position`, and now sends these older versions. */
  note(watch: ApiRequest, start: string, position: string, versions: readonly string[]): void {
    if (versions.length === 0) return;
    const key = clientOf(watch);
    const points = new Map(this.#points.get(key));
    for (const version of versions) {
      // A client that got this version from the watch before may have missed everything since.
      const sentBefore = compareVersions(version, start) >= 0 || (points.get(version) ?? position) !== position;
      points.delete(version);
      points.set(version, sentBefore ? AMBIGUOUS : position);
    }
    this.#points.set(key, [...points].slice(-MAX_POINTS));
    this.#follow(key, watch);
    dropOldest(this.#points, MAX_WATCHES);
  }

  /** Where a watch must resume in place of the version that it names. Any other list or watch shows that the client has moved on. */
  positionOf(request: ApiRequest): string | undefined {
    if (this.#points.size === 0 || (request.verb !== 'watch' && request.verb !== 'list')) return undefined;
    const key = clientOf(request);
    if (this.#watches.has(key)) return undefined;
    const { resourceVersion, sendInitialEvents } = request.options;
    const resumes = request.verb === 'watch' && !sendInitialEvents;
    const position = resumes ? new Map(this.#points.get(key)).get(resourceVersion) : undefined;
    if (position === undefined) this.#points.delete(key);
    else if (position !== AMBIGUOUS) this.#follow(key, request);
    return position;
  }

  #follow(key: string, { signal }: ApiRequest): void {
    if (signal.aborted || this.#watches.get(key) === signal) return;
    this.#watches.set(key, signal);
    signal.addEventListener('abort', () => this.#watches.get(key) === signal && this.#watches.delete(key));
  }
}

function clientOf(request: ApiRequest): string {
  return fingerprintOf([request.caller, request.agent, request.query]);
}
