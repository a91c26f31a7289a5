import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { parseMember, parseMembers, spellMember } from '../../../src/site/members.ts';
import { runs } from '../wire/cases.ts';

test.each([
  ['10.0.0.2', { host: '10.0.0.2', port: 10269 }],
  [' Shop-A/Till.Local:7 ', { name: 'shop-a', host: 'till.local', port: 7 }],
  ['a/[fd00::2]:7', { name: 'a', host: 'fd00::2', port: 7 }],
  ['a/fd00::2', { name: 'a', host: 'fd00::2', port: 10269 }],
  ...['', 'a/', '/b', 'a/b/c', 'b:0', 'b:65536', 'b:x', '[1:2]:3', 'https://b', 'a b'].map((text) => [text, undefined]),
] as [string, object][])('%j is %j', (text, member) => {
  expect(parseMember(text)).toEqual(member);
});

test("a ConfigMap's list may have line breaks, and loses only the entries that name no node", () => {
  const members = parseMembers('a/10.0.0.1, b/10.0.0.2:7\r\n10.0.0.3,??,\n', 9);
  expect(members.map(spellMember)).toEqual(['a/10.0.0.1:9', 'b/10.0.0.2:7']);
});

test('whatever is accepted reads the same once it is spelt out', async () => {
  const pieces = fc.constantFrom('a', 'B', '/', ':', '::', '[', ']', '.', '-', '1', '10269', 'fd00', ' ');
  const text = fc.oneof(
    fc.array(pieces, { maxLength: 8 }).map((parts) => parts.join('')),
    fc.tuple(fc.domain(), fc.oneof(fc.ipV4(), fc.ipV6(), fc.domain())).map((parts) => parts.join('/')),
  );
  const roundTrips = (given: string) => {
    const member = parseMember(given);
    expect(member && parseMember(spellMember(member))).toEqual(member);
  };
  await fc.assert(fc.property(text, roundTrips), runs(500));
});
