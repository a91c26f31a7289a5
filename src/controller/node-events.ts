import { hash } from 'node:crypto';
import type { Event } from 'kubernetes-types/core/v1.d.ts';
import { callJson } from '../kube/own-request.ts';
import { StatusError } from '../kube/status.ts';
import type { ControllerContext } from './context.ts';
import { WorkQueue } from './work-queue.ts';

export interface NodeWarning {
  readonly node: string;
  readonly uid: string;
  readonly reason: string;
  readonly message: string;
  /** Warnings for the same node and reason give one Event, unless they differ in this. */
  readonly occasion: string;
}

/** Posts Warning Events on Nodes. Of those that wait, it keeps the latest for each node and reason. */
export class NodeEvents {
  readonly posts: WorkQueue;
  readonly #context: ControllerContext;
  readonly #waiting = new Map<string, NodeWarning>();

  constructor(context: ControllerContext) {
    this.#context = context;
    this.posts = new WorkQueue(context, 'post an Event', (key, signal) => this.#post(key, signal));
  }

  warn(warning: NodeWarning): void {
    const key = `${warning.node}/${warning.reason}`;
    this.#waiting.set(key, warning);
    this.posts.add(key);
  }

  async #post(key: string, signal: AbortSignal): Promise<void> {
    const warning = this.#waiting.get(key);
    if (!warning) return;
    const { node, uid, reason, message, occasion } = warning;
    const now = new Date(this.#context.clock.date()).toISOString();
    const event: Event = {
      // Every replica arrives at this name, so the Event is there once.
      metadata: { name: `outpost-autonomy.${hash('sha256', `${uid} ${reason} ${occasion}`).slice(0, 24)}` },
      involvedObject: { apiVersion: 'v1', kind: 'Node', name: node, uid },
      type: 'Warning',
      reason,
      message,
      source: { component: 'outpost-controller' },
      firstTimestamp: now,
      lastTimestamp: now,
      count: 1,
    };
    await callJson(this.#context.handle, 'POST', '/api/v1/namespaces/default/events', { signal, json: event }).catch(
      (error: unknown) => {
        if (!(error instanceof StatusError && error.status.code === 409)) throw error;
      },
    );
    if (this.#waiting.get(key) === warning) this.#waiting.delete(key);
  }
}
