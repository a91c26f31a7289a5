import type { ApiRequest, ApiResponse } from '../kube/handler.ts';
import { UnreachableError } from '../kube/status.ts';
import { bufferResponse } from '../wire/framing.ts';

/** A write whose body can be read again. */
export type Write = ApiRequest & { readonly body: Buffer };

/** The server's answer or, where the server is out of reach or out of order, the hub's own if it has one. */
export async function orElse(
  attempt: Promise<ApiResponse>,
  own: () => Promise<ApiResponse | undefined> | ApiResponse | undefined,
): Promise<ApiResponse> {
  let failed: ApiResponse;
  try {
    const response = await attempt;
    if (response.status < 500) return response;
    failed = await bufferResponse(response);
  } catch (error) {
    const answer = error instanceof UnreachableError ? await own() : undefined;
    if (answer === undefined) throw error;
    return answer;
  }
  return (await own()) ?? failed;
}
