import { cacheSettings } from './cache.ts';
import { filteringSettings } from './filtering.ts';
import type { Values } from './kinds.ts';
import { leaseSettings } from './leases.ts';
import { doctorSettings, hubSettings, serverSettings } from './server.ts';
import { siteSettings } from './site.ts';
import { upstreamSettings } from './upstream.ts';
import { yurthubSettings } from './yurthub.ts';

/** The headings of the help and of docs/settings.md. */
export const sections = {
  'The hub': hubSettings,
  'The API server': upstreamSettings,
  Listening: serverSettings,
  Filters: filteringSettings,
  Cache: cacheSettings,
  'Leader election': leaseSettings,
  Sites: siteSettings,
  Fleets: doctorSettings,
  "Yurthub's flags with no effect here": yurthubSettings,
};

type Merged<Parts> = (Parts extends unknown ? (part: Parts) => void : never) extends (all: infer All) => void
  ? { [Key in keyof All]: All[Key] }
  : never;

export const settingsTable: Merged<(typeof sections)[keyof typeof sections]> = Object.assign(
  {},
  ...Object.values(sections),
);

export type Settings = Values<typeof settingsTable>;
