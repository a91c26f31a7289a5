import type { Handler, Link } from '../kube/handler.ts';
import { annotateNode } from '../kube/own-request.ts';
import { MISSED_PEERS_ANNOTATION } from '../kube/site.ts';

const RETRY_MS = 5000;

/** Keeps the peers that this hub misses in an annotation of its Node, by which the controller tells dead from cut off. */
export class MissedPeers {
  readonly close: () => void;
  readonly #write: (names: string) => Promise<unknown>;
  readonly #link: Link;
  #names = '';
  /** Unknown at first, since an earlier run may have left some. */
  #written: string | undefined;
  #writing = false;
  #retry: NodeJS.Timeout | undefined;

  constructor(nodeName: string, server: Handler, link: Link) {
    this.#write = (names): Promise<unknown> =>
      annotateNode(server, nodeName, { [MISSED_PEERS_ANNOTATION]: names || null });
    this.#link = link;
    const stop = link.onChange(() => void this.#sync());
    this.close = (): void => {
      stop();
      clearTimeout(this.#retry);
    };
  }

  set(names: readonly string[]): void {
    this.#names = names.toSorted().join(',');
    void this.#sync();
  }

  async #sync(): Promise<void> {
    if (this.#writing) return;
    this.#writing = true;
    clearTimeout(this.#retry);
    try {
      while (this.#link.online && this.#names !== this.#written) {
        const names = this.#names;
        // A write that fails may have arrived all the same.
        this.#written = undefined;
        await this.#write(names);
        this.#written = names;
      }
    } catch {
      this.#retry = setTimeout(() => this.#sync(), RETRY_MS).unref();
    }
    this.#writing = false;
  }
}
