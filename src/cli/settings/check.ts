import { builtInFilters } from '../../../filters/index.ts';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { SettingError } from '../../base/setting-error.ts';
import type { Log } from '../../base/telemetry.ts';
import { selectFilters } from '../../filtering/selection.ts';
import { openCredentials } from '../../host/credentials/credentials.ts';
import { readGivenPair } from '../../host/pki/serving.ts';
import type { HubOptions } from '../../hub.ts';
import { DEBUG_VERBOSITY } from '../log.ts';
import { type Settings, settingsTable } from './index.ts';
import { flagOf, type SettingsTable } from './kinds.ts';
import { podAddress } from './server.ts';

const ANY_ADDRESS = ['0.0.0.0', '::'];

/**
 * Reads the files that the settings name, and throws a `SettingError` where the hub would not start on them. It writes
 * and sends nothing. The `credentials` in the result follow their files until they are closed.
 */
export async function checkSettings(settings: Settings, log: Log): Promise<HubOptions> {
  refuseLocalMode(settings);
  checkPorts(settings);
  if (settings.offlineLeases.length > 0 && settings.workingMode !== 'edge') {
    throw new SettingError('--offline-leases needs --working-mode=edge: in cloud mode nothing is answered offline');
  }
  const addresses = addressesOf(settings);
  const selection = await selectFilters(builtInFilters, settings);
  const clock = SYSTEM_CLOCK;
  const credentials = await openCredentials(settings, log, clock);
  const { nodeName, cluster } = credentials;
  if (!nodeName) throw new SettingError('--node-name is needed, because the credentials do not name a node');
  const logRequests = settings.v >= DEBUG_VERBOSITY;
  const options = { ...settings, ...addresses, selection, credentials, cluster, nodeName, logRequests, log, clock };
  readGivenPair(options);
  return options;
}

export function ignoredSettings(settings: Readonly<Record<string, unknown>>): { flag: string; why: string }[] {
  return Object.entries(settingsTable as SettingsTable).flatMap(([key, { ignored }]) =>
    ignored && settings[key] !== undefined ? [{ flag: `--${flagOf(key)}`, why: ignored }] : [],
  );
}

export function addressesOf(settings: Settings): Pick<HubOptions, 'address' | 'secureAddresses'> {
  const { enableDummyIf, dummyIfName, bindProxyAddress } = settings;
  const address = podAddress(settings);
  const flag = enableDummyIf ? '--dummy-if-ip' : '--bind-proxy-address';
  if (ANY_ADDRESS.includes(address))
    throw new SettingError(`${flag}: pods cannot be sent to ${address}; name one address`);
  if (enableDummyIf && !/^\w[\w.-]{0,14}$/.test(dummyIfName)) {
    throw new SettingError(
      `--dummy-if-name: ${JSON.stringify(dummyIfName)} is not 1 to 15 letters, digits, dots and dashes`,
    );
  }
  const covered = bindProxyAddress === address || bindProxyAddress === (address.includes(':') ? '::' : '0.0.0.0');
  return {
    address,
    secureAddresses: covered || bindProxyAddress === '::' ? [bindProxyAddress] : [address, bindProxyAddress],
  };
}

function refuseLocalMode({ workingMode, hostControlPlaneAddress }: Settings): void {
  const why = "the hub is no load balancer for a hosted control plane, so it lacks Yurthub's local mode";
  if (workingMode === 'local') throw new SettingError(`--working-mode=local: ${why}`);
  if (hostControlPlaneAddress) throw new SettingError(`--host-control-plane-address: ${why}`);
}

function checkPorts({ proxyPort, proxySecurePort, servePort }: Settings): void {
  const ports = [proxyPort, proxySecurePort, servePort];
  if (new Set(ports).size < ports.length) {
    throw new SettingError(
      `--proxy-port, --proxy-secure-port and --serve-port must differ, but are ${ports.join(', ')}`,
    );
  }
}
