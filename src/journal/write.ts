import { type ApiRequest, type ApiResponse, type Headers, header } from '../kube/handler.ts';
import { UnreachableError } from '../kube/status.ts';
import { formatOf } from '../wire/encoding.ts';
import { bufferResponse } from '../wire/framing.ts';
import { type RawObject, readObject } from '../wire/raw-object.ts';

/** A write whose body can be read again. */
export type Write = ApiRequest & { readonly body: Buffer };

/** Undefined where the hub cannot read the body. That is for the server to judge. */
export function objectIn<T>(
  message: { headers: Headers; body: Buffer },
  read: (object: RawObject) => T,
): T | undefined {
  const format = formatOf(header(message.headers, 'content-type'));
  try {
    return format && read(readObject(format.encoding, message.body));
  } catch {
    return undefined;
  }
}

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
