import type { Observable } from '../base/telemetry.ts';
import type { Stage } from '../kube/handler.ts';
import { type EventOptions, EventRelay } from './events.ts';
import { TokenReplay } from './tokens.ts';

export interface JournalReport {
  readonly outbox: {
    readonly events: number;
    readonly bytes: number;
    readonly delivered: number;
    readonly dropped: number;
  };
  readonly tokens: { readonly kept: number; readonly replayed: number };
}

export interface Journal extends Observable<JournalReport> {
  /** Goes above the stage of `Callers`. */
  readonly stage: Stage;
  close(): void;
}

/** The two writes that are answered offline: kubelet's token requests, and Events. */
export function createJournal(options: EventOptions): Journal {
  const events = new EventRelay(options);
  const tokens = new TokenReplay(options.store, options.principals, events.offerCredential.bind(events));
  const { outbox } = events;
  return {
    stage: (next) => tokens.stage(events.stage(next)),
    close: () => events.close(),
    report: () => ({
      outbox: {
        events: outbox.size,
        bytes: outbox.bytes,
        delivered: events.delivered,
        dropped: events.dropped.samples().reduce((sum, { value }) => sum + value, 0),
      },
      tokens: { kept: tokens.size, replayed: tokens.replayed },
    }),
    metrics: () => [
      {
        name: 'outpost_outbox_events',
        help: 'Events that wait for delivery.',
        type: 'gauge',
        samples: [{ value: outbox.size }],
      },
      {
        name: 'outpost_outbox_delivered_total',
        help: 'Events delivered from the outbox.',
        type: 'counter',
        samples: [{ value: events.delivered }],
      },
      {
        name: 'outpost_outbox_dropped_total',
        help: 'Events lost: the outbox was full, the disk failed, or the server refused them or their author.',
        type: 'counter',
        samples: events.dropped.samples(),
      },
      {
        name: 'outpost_tokens_replayed_total',
        help: "kubelet's token requests answered with the token last issued.",
        type: 'counter',
        samples: [{ value: tokens.replayed }],
      },
    ],
  };
}
