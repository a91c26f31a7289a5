import type { TypeMeta } from './encoding.ts';
import { readJson } from './json/fields.ts';
import { type PathTree, type Plain, pathTree, same } from './plain.ts';
import { FieldCursor } from './protobuf/cursor.ts';
import { hasField, type Plan, planOf, readMessage } from './protobuf/fields.ts';
import { messageOf } from './protobuf/kinds/index.ts';
import type { Message } from './protobuf/schema.ts';
import type { RawObject } from './raw-object.ts';
import { containing } from './search.ts';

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
  const planFor = planner(tree);
  return {
    read(object): T {
      const { bytes, encoding } = object;
      if (encoding === 'protobuf') return readMessage(new FieldCursor(bytes), planFor(object.type)) as T;
      return (tree ? readJson(bytes, tree) : JSON.parse(bytes.toString())) as T;
    },
    write: (object, before, after) => (same(before, after) ? object : object.patched(before as Plain, after as Plain)),
  };
}

/** A test, far quicker than reading them, that is false only where an object has none of these fields. */
export function mayHave(paths: readonly string[]): (object: RawObject) => boolean {
  const keys = [...new Set(paths.map((path) => path.split('.').at(-1)))].map((key) => containing(`"${key}"`));
  const planFor = planner(pathTree(paths));
  return ({ bytes, encoding, type }) =>
    encoding === 'json' ? keys.some((isIn) => isIn(bytes)) : hasField(new FieldCursor(bytes), planFor(type));
}

function planner(tree: PathTree | undefined): (type: TypeMeta) => Plan {
  const plans = new Map<Message, Plan>();
  return (type) => {
    const message = messageOf(type);
    if (!plans.has(message)) plans.set(message, planOf(message, tree));
    return plans.get(message) as Plan;
  };
}
