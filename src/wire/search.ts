/** The bytes that fill API objects, roughly the most frequent first. */
const COMMON = '"etaoirnsc:l,pm{}fdu-g.0h12345678v9by';
/** Up to this length Node.js searches by `memchr` on the first byte; beyond it, it builds a table on every call. */
const SHORT = 7;

/** Whether bytes hold this text. Several times quicker than `includes`: it looks for the text's rarest byte. */
export function containing(text: string): (bytes: Buffer) => boolean {
  const needle = Buffer.from(text);
  const rarity = (byte: number): number => `${COMMON}${String.fromCharCode(byte)}`.indexOf(String.fromCharCode(byte));
  // A rare byte at the very end would leave an anchor so short that it matches everywhere.
  const ranks = [...needle.subarray(0, Math.max(1, needle.length - 3))].map(rarity);
  const offset = Math.max(0, ranks.indexOf(Math.max(...ranks)));
  const anchor = needle.subarray(offset, offset + SHORT);
  return (bytes) => {
    for (let at = bytes.indexOf(anchor, offset); at >= 0; at = bytes.indexOf(anchor, at + 1)) {
      if (needle.every((byte, i) => bytes[at - offset + i] === byte)) return true;
    }
    return false;
  };
}
