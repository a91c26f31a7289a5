import { expect, test } from '@jest/globals';
import { formatOf, parseAccept } from '../../../src/wire/encoding.ts';

test.each([
  ['', ['json']],
  ['application/vnd.kubernetes.protobuf, */*', ['protobuf', 'json']],
  ['*/*, application/vnd.kubernetes.protobuf', ['protobuf', 'json']],
  ['application/json;q=0.5,application/yaml', ['undefined', 'json']],
  ['application/json;as=Table;v=v1;g=meta.k8s.io,application/json', ['jsonTable', 'json']],
])('Accept %j is read in the order of preference', (accept, expected) => {
  expect(parseAccept(accept).map(({ encoding, as }) => `${encoding}${as}`)).toEqual(expected);
});

test('a Content-Type names its encoding whatever its parameters', () => {
  expect(formatOf('application/vnd.kubernetes.protobuf;stream=watch')).toEqual({ encoding: 'protobuf', as: '' });
  expect(formatOf('application/json; charset=utf-8')).toEqual({ encoding: 'json', as: '' });
  expect(formatOf('application/cbor')).toBeUndefined();
});
