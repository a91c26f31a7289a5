import type { TypeMeta } from '../../wire/encoding.ts';
import type { Plain } from '../../wire/plain.ts';

/** A List comes as its members before `items` (`open`), each `item`, and its other members (`close`). */
export type PartRole = 'object' | 'open' | 'item' | 'close';

export interface Part {
  readonly role: PartRole;
  readonly value: Plain;
  /** For an object or an item. */
  readonly type?: TypeMeta;
}

/** A line of the file, or a piece of a long one. */
export interface Line {
  readonly text: string;
  readonly number: number;
}

export interface Syntax {
  /** Calls `found` as soon as a part is whole. The function that it returns takes each line, and then none. */
  reader(found: (role: PartRole, value: unknown, line: number) => void): (line?: Line) => void;
  printer(): (part: Part) => string;
}
