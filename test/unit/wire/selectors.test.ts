import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import {
  implies,
  matchesFields,
  matchesLabels,
  parseFieldSelector,
  parseLabelSelector,
} from '../../../src/kube/selectors.ts';
import { runs } from './cases.ts';

const labels = (labelSelector: string) => ({ labelSelector, fieldSelector: '' });
const byField = (fieldSelector: string) => ({ labelSelector: '', fieldSelector });

test.each([
  ['a=1', '', true],
  ['a=1,b', 'a in (1,2), b', true],
  ['a=1', 'a!=2', true],
  ['!a', 'a notin (1)', true],
  ['a>5', 'a>3,a', true],
  ['a notin (1,2)', 'a!=2', true],
  ['a in (1,2)', 'a=1', false],
  ['a!=1', 'a', false],
  ['a>3', 'a>5', false],
  ['', '!a', false],
  ['a=(', '', false],
])('that %j implies %j is %s', (narrow, wide, expected) => {
  expect(implies(labels(narrow), labels(wide))).toBe(expected);
});

test('field selectors imply each other too', () => {
  expect(implies(byField('spec.nodeName==a,metadata.name=b'), byField('spec.nodeName=a'))).toBe(true);
  expect(implies(byField('metadata.name=b'), byField('spec.nodeName=a'))).toBe(false);
});

test('whatever a selector matches, one that it implies matches too', () => {
  const terms = ['', '=1', '=', '!=1', '!=2', ' in (1,2)', ' in (x,)', ' notin (1,2)', '>1', '>2', '<2', '<3'];
  const requirements = ['!a', ...terms.map((term) => `a${term}`)];
  const objects = [{}, ...['', '0', '1', '2', '3', 'x'].map((a) => ({ a }))];
  for (const narrow of requirements) {
    for (const wide of requirements.filter((it) => implies(labels(narrow), labels(it)))) {
      const selected = objects.filter((it) => matchesLabels(parseLabelSelector(narrow), it));
      expect(selected.filter((it) => !matchesLabels(parseLabelSelector(wide), it))).toEqual([]);
    }
  }
});

test('a field selector reads escapes, and takes an absent field for empty or false', () => {
  const object = { metadata: { name: 'a,b=c\\' } };
  expect(matchesFields(parseFieldSelector('metadata.name=a\\,b\\=c\\\\'), object)).toBe(true);
  expect(matchesFields(parseFieldSelector('spec.nodeName=,spec.hostNetwork=false,constructor='), object)).toBe(true);
  expect(matchesLabels(parseLabelSelector('constructor'), {})).toBe(false);
});

test('any text is parsed or refused with a 400', async () => {
  const text = fc.oneof(fc.string({ unit: 'binary' }), fc.string({ unit: fc.constantFrom(...'a1=!(),<> \\/.', 'in') }));
  await fc.assert(
    fc.property(text, fc.constantFrom(parseLabelSelector, parseFieldSelector), (selector, parse) => {
      try {
        matchesLabels(parse(selector), { a: '1' });
      } catch (error) {
        expect(error).toMatchObject({ status: { code: 400 } });
      }
    }),
    runs(2000),
  );
});

test.each(['a', 'a-', 'a.', '\\\\', 'a,', '('])('a megabyte of %j does not overflow the stack', (unit) => {
  const text = `${unit.repeat(2 ** 20 / unit.length)}!`;
  expect(() => parseLabelSelector(text)).toThrow('the selector');
  expect(() => parseFieldSelector(text)).toThrow('the selector');
});
