import { setTimeout as sleep } from 'node:timers/promises';
import type { Client } from '../support/index.ts';
import { decodeEvent, decodeList, type Item } from './decode.ts';

export interface Question {
  client: Client;
  /** With a query, if an empty one. */
  path: string;
  /** Lists the latest state in pages of this size. */
  limit?: number;
  timeoutSeconds?: number;
}

/** Lists and watches as client-go does, and keeps a record of what it was told. */
export class Informer {
  objects = new Map<string, string>();
  readonly seen: { version: number; at: number; type: string }[] = [];
  private version = 0;
  private listed = false;
  private running = new AbortController();
  private stopped = Promise.resolve();

  constructor(readonly question: Question) {}

  /** After `stop` it goes on from where it was. */
  start() {
    this.running = new AbortController();
    this.stopped = this.run(this.running.signal);
    return this;
  }

  stop() {
    this.running.abort();
    return this.stopped;
  }

  /** As after a restart of its process. */
  forget() {
    this.listed = false;
    this.version = 0;
  }

  private async run(stopped: AbortSignal) {
    while (!stopped.aborted) {
      const attempt = new AbortController();
      const abort = () => attempt.abort();
      stopped.addEventListener('abort', abort);
      await (this.listed ? this.watch(attempt.signal) : this.list(attempt.signal)).catch(() => sleep(50));
      stopped.removeEventListener('abort', abort);
    }
  }

  private async list(signal: AbortSignal) {
    const { client, path, limit } = this.question;
    const items: Item[] = [];
    let page = { version: 0, next: '', items };
    do {
      const latest = limit || this.version < 0;
      const query = latest ? `limit=${limit ?? 0}&continue=${page.next}` : `resourceVersion=${this.version}`;
      const { status, body } = await client.request(`${path}&${query}`, { signal });
      // The version is from before a restore of etcd.
      if (status === 504) this.version = -1;
      if (status !== 200) throw new Error(`the list was answered ${status}`);
      page = decodeList(body);
      items.push(...page.items);
    } while (page.next);
    this.objects = new Map(items.map(({ name, content }) => [name, content]));
    this.listed = true;
    this.note('LIST', page.version);
  }

  private async watch(signal: AbortSignal) {
    const { client, path, timeoutSeconds = 300 } = this.question;
    const query = `resourceVersion=${this.version}&allowWatchBookmarks=true&timeoutSeconds=${timeoutSeconds}`;
    const watch = await client.watch(`${path}&${query}`, { signal });
    while (this.listed) {
      const event = await watch.next(undefined, 2000 * timeoutSeconds);
      this.listed = event.type !== 'ERROR';
      if (!this.listed) break;
      const { name, version, content } = decodeEvent(event);
      if (event.type === 'DELETED') this.objects.delete(name);
      else if (event.type !== 'BOOKMARK') this.objects.set(name, content);
      this.note(event.type, version);
    }
    watch.close();
  }

  private note(type: string, version: number) {
    this.version = version;
    if (type !== 'BOOKMARK') this.seen.push({ type, version, at: performance.now() });
  }
}
