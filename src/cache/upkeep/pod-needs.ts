import { type ApiRequest, type ApiResponse, header } from '../../kube/handler.ts';
import { formatOf } from '../../wire/encoding.ts';
import { bufferResponse } from '../../wire/framing.ts';
import { readObject } from '../../wire/raw-object.ts';
import { type Need, needsBehind } from './needs.ts';
import { requestFor } from './refresher.ts';

export type Cached = (request: ApiRequest) => Promise<ApiResponse | undefined>;

/** The needs, followed through claims and volumes as far as the cache has them. */
export async function withNeedsBehind(needs: readonly Need[], cached: Cached): Promise<Need[]> {
  const all = [...needs];
  for (const need of all) {
    if (need.resource === 'configmaps' || need.resource === 'secrets') continue;
    const response = await cached(requestFor(need, AbortSignal.abort()));
    const format = response?.status === 200 && formatOf(header(response.headers, 'content-type'));
    if (format) all.push(...needsBehind(need, readObject(format.encoding, (await bufferResponse(response)).body)));
  }
  return all;
}
