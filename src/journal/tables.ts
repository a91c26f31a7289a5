const PREFIX = 'outbox.';

/**
 * Where a kind's records are stored. Earlier versions deliver whatever is in `outbox` as an Event, so every other kind
 * has tables that they do not read. The store keeps a second copy of those whose names begin with "outbox".
 */
export function tablesOf(kind: string): Record<'writes' | 'credentials' | 'authors', string> {
  return kind === 'events'
    ? { writes: 'outbox', credentials: 'outbox-credentials', authors: 'event-authors' }
    : { writes: PREFIX + kind, credentials: `outbox-credentials.${kind}`, authors: `authors.${kind}` };
}

/** The kinds, Events aside, that have writes among these tables. */
export function kindsIn(tables: readonly string[]): string[] {
  return tables.filter((name) => name.startsWith(PREFIX)).map((name) => name.slice(PREFIX.length));
}
