export * from '../index.ts';
export { image } from './image.ts';
export * from './kube-proxy.ts';
export { paths } from './node-files.ts';
export * from './rig.ts';
export * from './shop.ts';
