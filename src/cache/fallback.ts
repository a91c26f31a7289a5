import { parseDuration } from '../kube/duration.ts';
import type { ApiRequest, ApiResponse, Stage } from '../kube/handler.ts';
import { splitUrl } from '../kube/request.ts';
import { namesVersion } from '../kube/resource-version.ts';
import { UnreachableError } from '../kube/status.ts';
import { bufferResponse } from '../wire/framing.ts';
import type { Misses } from './misses.ts';
import type { Owners } from './owners.ts';
import type { Offline } from './reading/offline.ts';
import { isKeptRead } from './views/subject.ts';

const SHORTEST_TIMEOUT_MS = 2000;

/** The one place that decides to answer from the past: when no server answers a read, or one fails at it. */
export function fallingBack(offline: Offline, owners: Owners, misses: Misses, hit: () => void): Stage {
  async function remembered(request: ApiRequest): Promise<ApiResponse | undefined> {
    const owner = owners.known(request);
    const response = owner && (await offline.answer(request, owner));
    if (response) hit();
    else misses.note(request, owner ? 'not in the cache' : 'agent or caller is not cached');
    return response;
  }

  async function unlessFailed(request: ApiRequest, response: ApiResponse): Promise<ApiResponse> {
    const failed = await bufferResponse(response);
    return (await remembered(request)) ?? failed;
  }

  return (next) => (request) => {
    if (!isKeptRead(request)) return next(request);
    return next(request).then(
      (response) =>
        isServerFailure(request, response) && owners.known(request) ? unlessFailed(request, response) : response,
      async (error) => {
        const unreachable = error instanceof UnreachableError && !(error.sent && isHasty(request));
        const response = unreachable && (await remembered(request));
        if (!response) throw error;
        return response;
      },
    );
  };
}

/** A 504 for a named version tells the client that the version is from another history. That must reach it. */
function isServerFailure(request: ApiRequest, { status }: ApiResponse): boolean {
  if (status < 500 || request.verb === 'watch' || isHasty(request)) return false;
  return !(status === 504 && namesVersion(request.options.resourceVersion));
}

/** With so short a `timeout`, a caller that has lost its rights could make the server fail before it refuses. */
function isHasty({ url }: ApiRequest): boolean {
  const timeout = parseDuration(new URLSearchParams(splitUrl(url)[1]).get('timeout') ?? '') ?? 0;
  return timeout > 0 && timeout < SHORTEST_TIMEOUT_MS;
}
