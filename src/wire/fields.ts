import { readJson } from './json/fields.ts';
import { type Plain, pathTree, same } from './plain.ts';
import { FieldCursor } from './protobuf/cursor.ts';
import { type Plan, planOf, readMessage } from './protobuf/fields.ts';
import { messageOf } from './protobuf/kinds/index.ts';
import type { Message } from './protobuf/schema.ts';
import type { RawObject, TypeMeta } from './raw-object.ts';

export interface Fields<T> {
  /** A fresh value each time. In protobuf it throws for a path that the table in `protobuf/kinds/` lacks. */
  read(object: RawObject): T;
  /**
   * Applies the differences between `before`, which `read` gave and nobody changed since, and `after`. With none,
   * it returns `object` itself. An element of a list keeps its undeclared fields when it is changed or moved.
   */
  write(object: RawObject, before: T, after: T): RawObject;
}

/**
 * Some fields of an object as plain values in their JSON shape, whatever its encoding. A path passes through
 * arrays (`spec.containers.env`) and takes all below its end. The path "" is the whole object: in protobuf, as much
 * of it as the table has.
 */
export function fields<T>(paths: readonly string[]): Fields<T> {
  const tree = paths.includes('') ? undefined : pathTree(paths);
  const plans = new Map<Message, Plan>();

  function planFor(type: TypeMeta): Plan {
    const message = messageOf(type);
    const plan = plans.get(message) ?? planOf(message, tree);
    plans.set(message, plan);
    return plan;
  }

  return {
    read(object): T {
      const { bytes, encoding } = object;
      if (encoding === 'protobuf') return readMessage(new FieldCursor(bytes), planFor(object.type)) as T;
      return (tree ? readJson(bytes, tree) : JSON.parse(bytes.toString())) as T;
    },
    write: (object, before, after) => (same(before, after) ? object : object.patched(before as Plain, after as Plain)),
  };
}
