/** Orders two resourceVersions of one resource: decimal numbers that may not fit a double. */
export function compareVersions(a: string, b: string): number {
  const width = Math.max(a.length, b.length);
  const left = a.padStart(width, '0');
  const right = b.padStart(width, '0');
  return left < right ? -1 : left > right ? 1 : 0;
}

/** "" asks for the latest state and "0" for any; everything else names a point in history. */
export function namesVersion(resourceVersion: string): boolean {
  return resourceVersion !== '' && resourceVersion !== '0';
}
