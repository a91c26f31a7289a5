export type Encoding = 'json' | 'protobuf';

export interface MediaRange {
  /** Undefined for YAML, CBOR and the rest. */
  readonly encoding: Encoding | undefined;
  /** The form asked for: "", `Table`, `PartialObjectMetadataList`. */
  readonly as: string;
  readonly text: string;
}

const MEDIA_TYPES = { json: 'application/json', protobuf: 'application/vnd.kubernetes.protobuf' } as const;
const ENCODINGS = new Map<string, Encoding>([
  [MEDIA_TYPES.json, 'json'],
  [MEDIA_TYPES.protobuf, 'protobuf'],
]);

/** From a Content-Type. kube-apiserver seldom repeats `as` there: the request's Accept and the body's kind tell. */
export function formatOf(contentType: string): { encoding: Encoding; as: string } | undefined {
  const encoding = ENCODINGS.get(mediaType(contentType));
  return encoding && { encoding, as: parameter(contentType, 'as') ?? '' };
}

/** In the server's order of preference: by quality, then wildcards last. No header, or a wildcard, means JSON. */
export function parseAccept(accept: string): readonly MediaRange[] {
  if (lastAccept?.text !== accept) lastAccept = { text: accept, ranges: rangesOf(accept) };
  return lastAccept.ranges;
}

/** Several stages ask about one request's header. */
let lastAccept: { readonly text: string; readonly ranges: readonly MediaRange[] } | undefined;

function rangesOf(accept: string): MediaRange[] {
  if (accept.trim() === '') return [{ encoding: 'json', as: '', text: MEDIA_TYPES.json }];
  return accept
    .split(',')
    .map((text) => ({ text: text.trim(), type: mediaType(text), quality: Number(parameter(text, 'q') ?? 1) || 0 }))
    .sort((a, b) => b.quality - a.quality || wildcards(a.type) - wildcards(b.type))
    .map(({ text, type }) => ({
      encoding: type === '*/*' || type === '*' || type === 'application/*' ? 'json' : ENCODINGS.get(type),
      as: parameter(text, 'as') ?? '',
      text,
    }));
}

export function contentTypeOf(encoding: Encoding, stream?: 'watch'): string {
  return stream && encoding === 'protobuf' ? `${MEDIA_TYPES.protobuf};stream=watch` : MEDIA_TYPES[encoding];
}

function mediaType(text: string): string {
  const end = text.indexOf(';');
  return (end < 0 ? text : text.slice(0, end)).trim();
}

function parameter(text: string, name: string): string | undefined {
  if (!text.includes(';')) return undefined;
  const pairs = text.split(';').map((pair) => pair.split('='));
  return pairs.findLast(([key]) => key?.trim() === name)?.[1]?.trim();
}

function wildcards(type: string): number {
  return type.startsWith('*') ? 2 : Number(type.endsWith('*'));
}

export interface TypeMeta {
  readonly apiVersion: string;
  readonly kind: string;
}
