import { join } from 'node:path';
import type { Resource } from '../kube/request.ts';
import type { StoreOptions } from '../store/protocol.ts';
import type { CachePolicyOptions } from './policy.ts';

/** Enough to read the cache. */
export interface CacheLocation {
  readonly rootDir: string;
  readonly cacheKeyFile?: string;
  readonly kubeletRootDir: string;
}

export interface CacheOptions extends CacheLocation, CachePolicyOptions {
  readonly cacheMaxSize: number;
  readonly poolScopeResources: readonly Resource[];
}

export function storeOptions({ rootDir, cacheKeyFile }: CacheLocation): StoreOptions {
  return { directory: join(rootDir, 'cache'), keyFile: cacheKeyFile };
}
