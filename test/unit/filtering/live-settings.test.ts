import { expect, test } from '@jest/globals';
import { builtInFilters } from '../../../filters/index.ts';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { followLiveSettings, type LiveSettings } from '../../../src/filtering/live-settings.ts';

function read(data: Record<string, string>) {
  let settings: LiveSettings;
  followLiveSettings(
    { handle: () => new Promise(() => {}), clock: SYSTEM_CLOCK, signal: AbortSignal.abort() },
    {
      tables: { table: () => new Map<string, any>([['kube-system', data]]) },
      namespace: 'kube-system',
      selection: builtInFilters.map((filter) => ({ filter, enabled: true, agents: [] })),
      apply: (it) => (settings = it),
      trouble: () => {},
    },
  );
  return settings!;
}

test('cache_agents may take an agent out of *', () => {
  expect(read({ cache_agents: '*, -Kubectl/v1.34,\r\n-go-http-client' })).toMatchObject({
    cacheAgents: ['*', '-kubectl', '-go-http-client'],
    mistakes: [],
  });
});

test.each([
  ['cache_agents', '-*'],
  ['cache_agents', '-'],
  ['cache_agents', '- kubectl'],
  ['serviceenv', '-kubelet'],
])('%s: %s is reported, since it would do nothing', (key, name) => {
  expect(read({ [key]: name })).toMatchObject({
    cacheAgents: [],
    mistakes: [`${key}: "${name}" is not an agent's name`],
  });
});
