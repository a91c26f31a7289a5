import { IP_ADDRS_NO_IPAM, PLUGIN_PATH, splitPluginUrl } from '../kube/calico.ts';
import type { ApiRequest, ApiResponse, Handler, Stage } from '../kube/handler.ts';
import { isLongRunning, parseRequestInfo } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';
import { isPodGet, withAnnotations } from './pod-answer.ts';

/** Answers any request, and knows what to do for the CNI plugin's. `adapted` says that it came by that path. */
export type PluginHandler = (request: ApiRequest, adapted: boolean, next: Handler) => Promise<ApiResponse>;

/**
 * Serves the path that an adapted CNI configuration names, and there keeps pods' authors from using the hub's flag. It
 * runs without `--network-plugin=calico` too, since such a configuration stays on the node until Calico rewrites it.
 */
export function pluginPath(serve: PluginHandler = (request, _, next): Promise<ApiResponse> => next(request)): Stage {
  return (next) => {
    const guarded: Handler = async (request) => {
      const response = await next(request);
      if (!isPodGet(request) || response.status !== 200) return response;
      return withAnnotations(response, () => ({ [IP_ADDRS_NO_IPAM]: undefined }));
    };
    const servePrefixed: Handler = async (asked) => {
      const split = splitPluginUrl(asked.url);
      const request = split && { ...asked, ...parseRequestInfo(asked.method, split.url) };
      // The listener has taken it for a short request, and applied the limits for those.
      if (!request || isLongRunning(request))
        throw new StatusError(400, 'BadRequest', `outpost serves only Calico's CNI plugin under ${PLUGIN_PATH}`);
      return serve(request, true, split.flagOwner === 'hub' ? guarded : next);
    };
    return (request) => (request.url.startsWith(PLUGIN_PATH) ? servePrefixed(request) : serve(request, false, next));
  };
}
