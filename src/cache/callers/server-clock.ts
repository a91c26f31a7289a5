import { type Headers, header } from '../../kube/handler.ts';

/** The API server's time, which is what tokens expire by. A node's own clock may jump by decades. */
export class ServerClock {
  #notBefore = 0;
  #offset: number | undefined;

  /** This time is known to have passed before the process started. */
  passed(time: number): void {
    this.#notBefore = Math.max(this.#notBefore, time);
  }

  /** Takes the time from an answer of the server. */
  set(headers: Headers): void {
    const date = Date.parse(header(headers, 'date'));
    if (!Number.isNaN(date)) this.#offset = date - performance.now();
  }

  now(): number {
    if (this.#offset !== undefined) return this.#offset + performance.now();
    return Math.max(Date.now(), this.#notBefore + performance.now());
  }
}
