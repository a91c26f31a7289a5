declare module 'prom-client/lib/registry.js' {
  export default class Registry {
    registerMetric(metric: { name: string; get(): object }): void;
    metrics(): Promise<string>;
  }
}
