import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { containing } from '../../../src/wire/search.ts';
import { runs } from './cases.ts';

test('containing finds a text wherever includes does', async () => {
  const text = fc.string({ unit: fc.constantFrom('e', 'F', 'é', 'eeeeeeeF'), maxLength: 5 });
  await fc.assert(
    fc.property(text, text, (needle, haystack) => {
      expect(containing(needle)(Buffer.from(haystack))).toBe(haystack.includes(needle));
    }),
    runs(1000),
  );
});
