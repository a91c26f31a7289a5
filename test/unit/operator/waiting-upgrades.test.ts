import { expect, test } from '@jest/globals';
import { podTable } from '../../../src/cli/onsite/print.ts';

const waiting = { type: 'PodNeedUpgrade', status: 'True', message: 'controllerrevision: new' };
const images = { type: 'PodImageReady', message: 'controllerrevision: new' };

function lastColumn(...conditions: { type: string; status: string }[]) {
  const ownerReferences = [{ apiVersion: 'apps/v1', kind: 'DaemonSet', name: 'till', uid: '', controller: true }];
  const pod = { metadata: { name: 'till', ownerReferences }, status: { conditions } };
  return podTable([{ pod, runs: [], reported: true }], 'shop').match(/\S+$/gm);
}

test('outpost pods has the column UPGRADE only while one waits', () => {
  expect(lastColumn({ ...waiting, status: 'False' })).toEqual(['IP', '<none>']);
  expect(lastColumn(waiting)).toEqual(['UPGRADE', 'Waiting']);
});

test.each([
  ['Pulling', { status: 'False' }],
  ['Pulled', { status: 'True' }],
  ['PullFailed', { status: 'False', reason: 'PullImageFail' }],
  ['PullOutdated', { status: 'True', message: 'controllerrevision: old' }],
])('it shows %s for the images', (word, condition) => {
  expect(lastColumn(waiting, { ...images, ...condition })).toEqual(['UPGRADE', word]);
});
