import type { Filter } from '../src/filtering/api.ts';
import { calicoAddresses } from './calicoaddresses.ts';
import { calicoConfig } from './calicoconfig.ts';
import { discardCloudService } from './discardcloudservice.ts';
import { forwardKubeSvcTraffic } from './forwardkubesvctraffic.ts';
import { inClusterConfig } from './inclusterconfig.ts';
import { localEndpoints } from './localendpoints.ts';
import { masterService } from './masterservice.ts';
import { nodePortIsolation } from './nodeportisolation.ts';
import { noProxy } from './noproxy.ts';
import { rootCa } from './rootca.ts';
import { serviceEnv } from './serviceenv.ts';
import { serviceTopology } from './servicetopology.ts';
import { siteEndpoints } from './siteendpoints.ts';

/** The one order. Being listed here is what registers a filter, so none can be without a place. */
export const builtInFilters: readonly Filter[] = [
  serviceTopology,
  masterService,
  discardCloudService,
  inClusterConfig,
  nodePortIsolation,
  forwardKubeSvcTraffic,
  serviceEnv,
  noProxy,
  rootCa,
  localEndpoints,
  siteEndpoints,
  calicoConfig,
  calicoAddresses,
];
