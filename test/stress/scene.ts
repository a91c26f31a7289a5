import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { accountOf } from '../api/cache/outage.ts';
import {
  type Cluster,
  configMap,
  eventually,
  type Flags,
  type Hub,
  pod,
  protobuf,
  service,
  sharedCluster,
  startHub,
  tempDir,
  times,
  unique,
} from '../support/index.ts';
import { decodeList } from './decode.ts';
import { Informer, type Question } from './informer.ts';
import { dice } from './scenario.ts';

const KINDS = ['configmaps', 'services', 'pods'] as const;

/** A hub, a namespace whose objects keep changing, and readers of every kind: node and pod, shared and not. */
export class Scene {
  readonly informers: Informer[];
  /** Where the changes go. */
  writer;
  writes = 0;
  private readonly random;
  private churning?: Promise<void>;

  constructor(
    readonly hub: Hub,
    readonly namespace: string,
    /** May read the namespace's ConfigMaps and Services. */
    readonly token: string,
    private readonly objects: number,
    name: string,
  ) {
    const front = 'labelSelector=tier%3Dfront';
    const coredns = hub.podClient({ token, agent: 'coredns' });
    const questions: Question[] = [
      { client: hub.client({ accept: protobuf }), path: `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}` },
      { client: hub.client(), path: `${this.path('configmaps')}?`, limit: Math.ceil(objects / 3) },
      { client: coredns, path: `${this.path('configmaps')}?${front}` },
      { client: coredns, path: `${this.path('services')}?${front}` },
      { client: hub.podClient({ token, agent: 'kube-proxy', accept: protobuf }), path: `${this.path('services')}?` },
    ];
    this.informers = questions.map((question) => new Informer(question));
    this.writer = hub.cluster.admin;
    this.random = dice(`${name} changes`);
  }

  path(resource: string) {
    return `/api/v1/namespaces/${this.namespace}/${resource}`;
  }

  object(kind: (typeof KINDS)[number], index: number) {
    const labels = { tier: this.random.pick(['front', 'back']) };
    const noise = times(100, () => this.random.below(2 ** 32).toString(36)).join('');
    const metadata = { namespace: this.namespace, name: `object-${index}`, labels, annotations: { noise } };
    if (kind === 'pods') return pod(metadata, { nodeName: this.hub.nodeName });
    return kind === 'services' ? service(metadata, { clusterIP: 'None' }) : configMap(metadata);
  }

  event(name: string, message = 'Pulling image') {
    const { namespace } = this;
    const involvedObject = { kind: 'Pod', namespace, name: 'object-0' };
    return { apiVersion: 'v1', kind: 'Event', metadata: { namespace, name }, involvedObject, reason: 'Test', message };
  }

  get lease() {
    const metadata = { namespace: 'kube-node-lease', name: this.hub.nodeName };
    return { apiVersion: 'coordination.k8s.io/v1', kind: 'Lease', metadata, spec: { holderIdentity: metadata.name } };
  }

  fill() {
    return this.writer.createAll(KINDS.flatMap((kind) => times(this.objects, (index) => this.object(kind, index))));
  }

  /** Creates, edits or deletes one object. */
  async change(kind = this.random.pick(KINDS)) {
    const object = this.object(kind, this.random.below(this.objects));
    const deletes = this.random.below(6) === 0;
    await (deletes ? this.writer.delete(object) : this.writer.patch(object, { metadata: object.metadata })).catch(
      (error) => (error.status === 404 ? this.writer.create(object) : Promise.reject(error)),
    );
    this.writes++;
  }

  /** Keeps changing objects, until `settle`. */
  churn(pauseMs = 50) {
    const loop = async () => {
      await sleep(pauseMs);
      while (this.churning) await this.change().then(() => sleep(pauseMs));
    };
    this.churning = loop();
  }

  async stopChurn() {
    const { churning } = this;
    this.churning = undefined;
    await churning;
  }

  /** Waits until every reader has the server's state. */
  async settle() {
    await this.stopChurn();
    for (const informer of this.informers) {
      const { items } = decodeList(await this.truth(informer.question));
      const state = new Map(items.map(({ name, content }) => [name, content]));
      await eventually(() => assert.deepEqual(informer.objects, state), { timeout: 120_000 });
    }
  }

  /** Waits until the hub says that every view is whole and on its way to the disk. */
  saved() {
    return eventually(async () => {
      const { problem, behind } = (await this.hub.admin('/v1/status')).json().cache;
      assert.deepEqual({ problem, behind }, { problem: undefined, behind: 0 }, this.hub.logs().slice(-3000));
    });
  }

  /** The server's own list: the latest, or the one at this version. */
  async truth({ client, path }: Question, version?: number) {
    const query = version ? `&resourceVersion=${version}&resourceVersionMatch=Exact` : '';
    const { status, body, text } = await this.writer.request(path + query, { accept: client.options.accept });
    assert.equal(status, 200, text);
    return body;
  }

  /** The hub's list, which must be a 503, given as undefined, or byte for byte the server's at the version it states. */
  async remembered(question: Question) {
    const { status, body, headers } = await question.client.request(question.path);
    if (status === 503) return undefined;
    assert.deepEqual([status, headers['cache-status']], [200, 'outpost; hit']);
    const list = decodeList(body);
    assert.equal(body.toString('latin1'), (await this.truth(question, list.version)).toString('latin1'));
    return list;
  }

  /** Offline, every reader's question gets the server's present objects. */
  async assertCovered(informers = this.informers) {
    for (const { question } of informers) {
      const list = await this.remembered(question);
      assert(list, `${question.path} is not answered offline:\n${this.hub.logs().slice(-3000)}`);
      assert.deepEqual(list.items, decodeList(await this.truth(question)).items);
    }
  }
}

/** The readers have started, and have the server's state. */
export async function openScene(name: string, options: { cluster?: Cluster; flags?: Flags; objects?: number } = {}) {
  const { cluster = sharedCluster(), flags, objects = 12 } = options;
  const namespace = await cluster.namespace(name);
  const nodeName = unique('node');
  await cluster.grant(accountOf(namespace), [{ resources: ['configmaps', 'services'] }], namespace);
  await cluster.grant(`system:node:${nodeName}`, [{ resources: ['configmaps'] }], namespace);
  const hub = await startHub({ cluster, nodeName, flags: { 'kubelet-root-dir': tempDir(), ...flags } });
  const scene = new Scene(hub, namespace, await cluster.token(namespace), objects, name);
  await scene.fill();
  for (const informer of scene.informers) informer.start();
  await scene.settle();
  return scene;
}
