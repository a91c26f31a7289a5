import { integer, type Message, microTime, one, time } from '../schema.ts';
import { anyObject, objectReference } from './meta.ts';

const series: Message = { count: one(1, integer), lastObservedTime: one(2, microTime) };

/** By apiVersion, since two groups have a kind of this name. */
export const eventMessages: Readonly<Record<string, Message>> = {
  v1: {
    ...anyObject,
    involvedObject: one(2, objectReference),
    reason: one(3),
    message: one(4),
    source: one(5, { component: one(1), host: one(2) }),
    firstTimestamp: one(6, time),
    lastTimestamp: one(7, time),
    count: one(8, integer),
    type: one(9),
    eventTime: one(10, microTime),
    series: one(11, series),
    reportingComponent: one(14),
  },
  'events.k8s.io/v1': {
    ...anyObject,
    eventTime: one(2, microTime),
    series: one(3, series),
    reportingController: one(4),
    reason: one(7),
    regarding: one(8, objectReference),
    note: one(10),
    type: one(11),
  },
};
