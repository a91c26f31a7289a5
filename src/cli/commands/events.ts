import { type Command, Option } from 'commander';
import type { Event } from 'kubernetes-types/core/v1.d.ts';
import { eventsIn, lastSeen, QUEUED_ANNOTATION } from '../../onsite/events.ts';
import { columns } from '../columns.ts';
import { addLocalNode } from '../onsite/node.ts';
import { ageOf, printJson } from '../onsite/print.ts';

const TITLES = ['NAMESPACE', 'LAST SEEN', 'TYPE', 'REASON', 'OBJECT', 'DELIVERY', 'MESSAGE'];

export function define(command: Command): void {
  command
    .option('--for <[kind/]name>', 'Only those about this object.')
    .addOption(new Option('-o, --output <format>', 'Print them for a program.').choices(['json']));
  const open = addLocalNode(command);
  command.action(async ({ output, for: about }: { output?: 'json'; for?: string }) => {
    const node = await open();
    const events = eventsIn(await node.events()).filter(
      (event) => node.includes(event.metadata.namespace) && (!about || isAbout(event, about)),
    );
    if (output) return printJson(events);
    if (!events[0]) return node.note(`No events found${node.where}.`);
    process.stdout.write(columns([TITLES, ...events.map(rowOf)].map((row) => row.slice(node.namespace ? 1 : 0))));
  });
}

function isAbout({ involvedObject }: Event, about: string): boolean {
  const [name, kind] = about.split('/').reverse();
  const its = String(involvedObject.kind).toLowerCase();
  const kindFits = !kind || !involvedObject.kind || [its, `${its}s`].includes(kind.toLowerCase());
  return kindFits && involvedObject.name === name;
}

function rowOf(event: Event): string[] {
  const { metadata, type, reason, involvedObject, message, series } = event;
  const count = Number(series?.count ?? event.count);
  return [
    metadata.namespace ?? '',
    `${ageOf(lastSeen(event))}${count > 1 ? ` (x${count})` : ''}`,
    type ?? '-',
    reason ?? '-',
    [involvedObject.kind, involvedObject.name].filter(Boolean).join('/'),
    metadata.annotations?.[QUEUED_ANNOTATION] ? 'queued' : 'sent',
    String(message ?? '').replace(/\s+/g, ' '),
  ];
}
