import type { View } from './view.ts';
import { isVital } from './view-key.ts';

/** For views that were read from disk to answer offline. The one in use may be larger. */
const BUDGET_BYTES = 16 << 20;

/** Decides whose objects stay in memory: those of shared views, and of the views that were read last. */
export class Memory {
  readonly pinned = new Set<string>();
  /** Oldest first. The value says whether it was read since the last `releaseIdle`. */
  readonly #recent = new Map<View, boolean>();

  read(view: View): void {
    const known = this.#recent.delete(view);
    this.#recent.set(view, true);
    if (known) return;
    const others = [...this.#recent.keys()].filter((other) => other !== view && !this.pinned.has(other.id));
    let bytes = others.reduce((sum, other) => sum + (other.content?.bytes ?? 0), view.content?.bytes ?? 0);
    // Pods' views go first, and a pod's read never costs the node one of its own.
    const [nodes, pods] = [others.filter(isNodes), others.filter((other) => !isNodes(other))];
    for (const other of isNodes(view) ? [...pods, ...nodes] : pods) {
      if (bytes <= BUDGET_BYTES) break;
      bytes -= other.content?.bytes ?? 0;
      this.release(other);
    }
  }

  releaseIdle(): void {
    for (const [view, read] of this.#recent) {
      if (read) this.#recent.set(view, false);
      else if (!this.pinned.has(view.id)) this.release(view);
    }
  }

  release(view: View): void {
    view.content?.close();
    view.content = undefined;
    view.loading = undefined;
    this.#recent.delete(view);
  }
}

function isNodes({ head }: View): boolean {
  return isVital(head.subject);
}
