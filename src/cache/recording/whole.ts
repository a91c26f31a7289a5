import type { ApiResponse } from '../../kube/handler.ts';
import { bufferResponse } from '../../wire/framing.ts';

export type Whole = ApiResponse & { body: Buffer };

/**
 * Passes an answer on unchanged and at its own pace, and shows `take` the whole of it, inflated, before its end.
 * `take` gets undefined for one that is larger than `limit`. It is not called for one that is cut short, which tells its
 * client nothing.
 */
export function whenWhole(response: ApiResponse, limit: number, take: (whole: Whole | undefined) => void): ApiResponse {
  const { body, headers, meter } = response;
  if (Buffer.isBuffer(body) && headers['content-encoding'] === undefined) {
    take(response as Whole);
    return response;
  }
  async function* passing(): AsyncGenerator<Buffer> {
    let chunks: Buffer[] = [];
    let size = 0;
    for await (const chunk of Buffer.isBuffer(body) ? [body] : body) {
      size += chunk.length;
      if (size <= limit) chunks.push(chunk);
      else chunks = [];
      meter?.hold(response, size <= limit ? size : 0);
      yield chunk;
    }
    const whole = size <= limit ? bufferResponse({ ...response, body: Buffer.concat(chunks) }, limit) : undefined;
    take(await whole?.catch(() => undefined));
    meter?.hold(response, 0);
  }
  // Without its length the client waits for the end of the stream, by when `take` has run.
  return { ...response, headers: { ...headers, 'content-length': undefined }, body: passing() };
}
