import type { Event } from 'kubernetes-types/core/v1.d.ts';
import type { Event as NewerEvent } from 'kubernetes-types/events/v1.d.ts';
import type { QueuedWrite } from '../journal/kind.ts';
import { parseRequestInfo, type Target } from '../kube/request.ts';
import { objectIn } from '../wire/framing.ts';
import { isPlain, type Plain } from '../wire/plain.ts';
import { FieldCursor } from '../wire/protobuf/cursor.ts';
import { planOf, readMessage } from '../wire/protobuf/fields.ts';
import { eventMessages } from '../wire/protobuf/kinds/event.ts';
import type { Message } from '../wire/protobuf/schema.ts';
import type { EventsAnswer } from './answers.ts';

/** On an Event that the cluster has yet to hear of, or whose last repeat it has. */
export const QUEUED_ANNOTATION = 'outpost/queued';

type EitherEvent = Partial<Event & NewerEvent>;

/** Each Event once, with its repeats applied, as the core group has it. The oldest comes first. */
export function eventsIn({ recent, queued }: EventsAnswer): Event[] {
  const waiting = new Set(queued.map(({ event }) => event));
  const events = [...Map.groupBy([...recent, ...queued], ({ event }) => event)].map(([path, writes]): Event => {
    // The URL has passed the hub's checks. The name may come from the body, and be one that no URL may hold.
    const { namespace, group } = parseRequestInfo('POST', (writes[0] as QueuedWrite).url).target as Target;
    const name = decodeURIComponent(path.slice(path.lastIndexOf('/') + 1));
    const createsFirst = writes.toSorted((a, b) => Number(a.method !== 'POST') - Number(b.method !== 'POST'));
    const merged: EitherEvent = {};
    for (const part of createsFirst.map((write) => read(write, group))) {
      Object.assign(merged, part, { series: part?.series ? { ...merged.series, ...part.series } : merged.series });
    }
    const { regarding, note, reportingController, ...event } = merged;
    return {
      ...event,
      apiVersion: 'v1',
      kind: 'Event',
      metadata: { namespace, name, ...(waiting.has(path) && { annotations: { [QUEUED_ANNOTATION]: 'true' } }) },
      // Of a repeat whose first the hub has not seen. Recorders name an Event after its object.
      involvedObject: event.involvedObject ?? regarding ?? { namespace, name: name.replace(/\.[^.]*$/, '') },
      message: event.message ?? note,
      reportingComponent: event.reportingComponent ?? reportingController,
    };
  });
  return events.sort((a, b) => (lastSeen(a) || 0) - (lastSeen(b) || 0));
}

/** In milliseconds since 1970. NaN where the Event does not say. */
export function lastSeen({ series, lastTimestamp, eventTime, firstTimestamp }: Event): number {
  return Date.parse(String(series?.lastObservedTime ?? lastTimestamp ?? eventTime ?? firstTimestamp));
}

/** Undefined for a body that is no Event. The outbox has not checked it, and it may be a pod's. */
function read({ method, contentType, body }: QueuedWrite, group: string): EitherEvent | undefined {
  const headers = { 'content-type': method === 'POST' ? contentType : 'application/json' };
  const message = eventMessages[group ? `${group}/v1` : 'v1'] ?? {};
  return objectIn({ headers, body: Buffer.from(body, 'base64') }, ({ encoding, bytes }) =>
    encoding === 'json'
      ? wellTyped(JSON.parse(bytes.toString()), message)
      : readMessage(new FieldCursor(bytes), planOf(message)),
  );
}

/** The single fields that `message` names, without those whose values are of another type. */
function wellTyped(object: Plain, message: Message): Plain {
  const kept: Plain = {};
  for (const [name, field] of Object.entries(message)) {
    const value = object[name];
    if ('scalar' in field && field.scalar.types.includes(typeof value)) kept[name] = value;
    else if ('message' in field && isPlain(value)) kept[name] = wellTyped(value, field.message);
  }
  return kept;
}
