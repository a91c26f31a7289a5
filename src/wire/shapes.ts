const kept: object[] = [];

/**
 * Keeps one instance of a short-lived class for good. When a full collection finds none, as between two lists, V8
 * forgets the class's shape and all the code that it had optimised for it, and the next list costs several times more.
 */
export function keepShape(instance: object): void {
  kept.push(instance);
}
