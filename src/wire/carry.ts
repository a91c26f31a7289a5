import { checkSize } from './malformed.ts';

/** Where something starts that the bytes at hand leave unfinished, and the least size at which to look again. */
export interface Unfinished {
  readonly start: number;
  readonly size: number;
}

/** The start of something that one chunk left unfinished. It is copied once, when its end has come. */
export class Carry {
  #pieces: Buffer[] = [];
  #size = 0;
  #needed = 0;

  get size(): number {
    return this.#size;
  }

  add(piece: Buffer): void {
    if (piece.length === 0) return;
    this.#size += piece.length;
    checkSize('an object', this.#size);
    this.#pieces.push(piece);
  }

  /** All that was carried, and then `last`. */
  take(last?: Buffer): Buffer {
    if (last && this.#size === 0) {
      checkSize('an object', last.length);
      return last;
    }
    if (last) this.add(last);
    const whole = join(this.#pieces);
    this.#pieces = [];
    this.#size = 0;
    return whole;
  }

  /** For formats that state their sizes: has `split` read what was carried, completed from `chunk`, and then the rest. */
  resume(chunk: Buffer, split: (bytes: Buffer, from: number) => Unfinished | undefined): void {
    for (let at = 0; at < chunk.length;) {
      let [bytes, from] = [chunk, at];
      at = this.#size === 0 ? chunk.length : at + this.#needed - this.#size;
      if (this.#size > 0) {
        this.add(chunk.subarray(from, at));
        if (at > chunk.length) return;
        [bytes, from] = [this.take(), 0];
      }
      const unfinished = split(bytes, from);
      if (!unfinished) continue;
      checkSize('an object', unfinished.size);
      this.#needed = unfinished.size;
      this.add(bytes.subarray(unfinished.start));
    }
  }
}

export function join(pieces: readonly Buffer[]): Buffer {
  return pieces.length === 1 ? (pieces[0] as Buffer) : Buffer.concat(pieces);
}
