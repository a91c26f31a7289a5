import { type Command, Option } from 'commander';
import type { Event } from 'kubernetes-types/core/v1.d.ts';
import { eventsIn } from '../../onsite/events.ts';
import { addLocalNode } from '../onsite/node.ts';
import { eventTable, printJson } from '../onsite/print.ts';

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
    process.stdout.write(eventTable(events, node.namespace));
  });
}

function isAbout({ involvedObject }: Event, about: string): boolean {
  const [name, kind] = about.split('/').reverse();
  const its = String(involvedObject.kind).toLowerCase();
  const kindFits = !kind || !involvedObject.kind || [its, `${its}s`].includes(kind.toLowerCase());
  return kindFits && involvedObject.name === name;
}
