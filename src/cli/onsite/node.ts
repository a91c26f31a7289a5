import { hostname } from 'node:os';
import { type Command, InvalidArgumentError, Option } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { type Inspection, inspectCache } from '../../cache/inspect.ts';
import { askHub } from '../../doctor/socket.ts';
import { type Kubelet, runningKubelet } from '../../install/kubelet.ts';
import { containersOf } from '../../install/pods.ts';
import type { Runtime } from '../../install/runtime.ts';
import { parseDuration } from '../../kube/duration.ts';
import type { Pod } from '../../kube/objects.ts';
import { type EventsAnswer, kubeletsPods, type PodsAnswer, queuedEvents } from '../../onsite/answers.ts';
import { type LivePod, livePods } from '../../onsite/live-pods.ts';
import { podsIn, runtimeOf } from '../../onsite/runtime.ts';
import { printable } from '../columns.ts';
import { addSettings } from '../settings/flags.ts';
import { type Settings, settingsTable } from '../settings/index.ts';

const HUB_MS = 10_000;

/** What can be learnt of the node's pods. */
export interface Survey {
  readonly pods: readonly LivePod[];
  /** Undefined where the hub does not answer. */
  readonly online: boolean | undefined;
}

/** This node, for a command that somebody runs on site. It makes do with whichever parts of it answer. */
export class LocalNode {
  readonly settings: Settings;
  /** Undefined for all of them. */
  readonly namespace: string | undefined;
  readonly kubelet: Kubelet | undefined = runningKubelet();
  readonly runtime: Runtime = runtimeOf(this.kubelet);
  readonly #said = new Set<string>();

  constructor(settings: Settings, namespace: string | undefined) {
    this.settings = settings;
    this.namespace = namespace;
  }

  /** On stderr, and only once. */
  note(line: string): void {
    if (!this.#said.has(line)) process.stderr.write(`${printable(line)}\n`);
    this.#said.add(line);
  }

  /** All pods of the namespace, or those of one name. */
  async survey(name?: string): Promise<Survey> {
    const { kubelet, settings } = this;
    const [answer, found] = await Promise.all([
      this.#ask<PodsAnswer>('pods', 'online', 'readiness is unknown'),
      podsIn(this.runtime, name).catch(({ message }: Error) => {
        throw new Error(`${message}; see \`systemctl status containerd\`, or crio`);
      }),
    ]);
    if (!kubelet)
      this.note('kubelet is not running, so no container is started or probed. See `systemctl status kubelet`.');
    const nodeName = settings.nodeName ?? kubelet?.hostnameOverride ?? hostname().toLowerCase();
    const listed = answer
      ? answer.pods
      : await this.#onDisk(({ cached }) => kubeletsPods(cached, nodeName)).catch(() => undefined);
    if (!listed) this.note("The cache lacks kubelet's list of pods, so only those that have started are known.");
    const pods = livePods(listed, found, Boolean(answer && kubelet)).filter(
      ({ pod: { metadata } }) => this.includes(metadata?.namespace) && metadata?.name === (name ?? metadata?.name),
    );
    return { pods, online: answer?.online };
  }

  /** The one pod of this name, which may be given as `pod/NAME`. */
  async find(given: string): Promise<Survey & { live: LivePod }> {
    const name = podName(given);
    const survey = await this.survey(name);
    requireOneNamespace(survey.pods.map(({ pod }) => pod));
    // A pod's successor may have its name.
    const live = survey.pods.find(({ runs }) => runs.some(({ state }) => state === 'running')) ?? survey.pods[0];
    if (!live) throw this.noSuchPod(name);
    return { ...survey, live };
  }

  noSuchPod(name: string): Error {
    return new Error(`this node has no pod ${name}${this.where}; see \`outpost pods\``);
  }

  async events(): Promise<EventsAnswer> {
    return (
      (await this.#ask<EventsAnswer>('events', 'queued', 'only the Events that wait on disk are shown')) ??
      this.#onDisk(async ({ store }) => ({ recent: [], queued: queuedEvents(store) }))
    );
  }

  includes(namespace: string | undefined): boolean {
    return namespace === (this.namespace ?? namespace);
  }

  /** The end of a sentence. */
  get where(): string {
    return this.namespace ? ` in the namespace ${this.namespace}` : '';
  }

  /** A hub of an earlier version gives a rehearsal whatever it is asked, and that lacks `field`. */
  async #ask<T extends object>(word: string, field: keyof T, loss: string): Promise<T | undefined> {
    const answer = await askHub<T>(this.settings.rootDir, word, HUB_MS).catch(() => undefined);
    if (answer && field in answer) return answer;
    if (answer) this.note(`The hub is older than this command, so ${loss}.`);
    else if (this.settings.workingMode === 'cloud') this.note(`The hub is in cloud mode, so ${loss}.`);
    else this.note(`The hub does not answer, so ${loss}. See \`systemctl status outpost\`.`);
    return undefined;
  }

  async #onDisk<T>(read: (cache: Inspection) => Promise<T>): Promise<T> {
    const cache = await inspectCache(this.settings, SYSTEM_CLOCK);
    return read(cache).finally(() => cache.store.close());
  }
}

/** Gives a command `-n`, `-A` and the hub's settings. Its action calls the returned function. */
export function addLocalNode(command: Command, { needsRoot = true } = {}): () => Promise<LocalNode> {
  command
    .option('-n, --namespace <name>', 'Only this namespace. (default: all)')
    .addOption(new Option('-A, --all-namespaces', 'The default.').hideHelp());
  // The hub's own --namespace is another thing, which only the settings file may name here.
  const table = { ...settingsTable, namespace: { ...settingsTable.namespace, read: (): undefined => undefined } };
  const read = addSettings(command, table, { shown: ['rootDir'], installed: true });
  return async () => {
    if (needsRoot && process.getuid?.() !== 0) throw new Error(`only root may do this: sudo outpost ${command.name()}`);
    const { namespace, allNamespaces } = command.opts<{ namespace?: string; allNamespaces?: boolean }>();
    command.setOptionValue('namespace', undefined);
    // As when the output goes to `head`.
    process.stdout.on('error', (error: NodeJS.ErrnoException) => process.exit(error.code === 'EPIPE' ? 0 : 1));
    return new LocalNode(await read(), (!allNamespaces && namespace) || undefined);
  };
}

export function podName(given: string): string {
  return given.replace(/^(po|pods?)\//, '');
}

/** Of pods that have the same name. */
export function requireOneNamespace(pods: readonly Pick<Pod, 'metadata'>[]): void {
  const namespaces = [...new Set(pods.map(({ metadata }) => metadata?.namespace))];
  if (namespaces.length > 1)
    throw new Error(`${namespaces.join(' and ')} each have a pod ${pods[0]?.metadata?.name}: choose with -n`);
}

export function requireContainer(pod: Pod, name: string): void {
  const names = containersOf(pod).map((it) => it.name);
  if (!names.includes(name))
    throw new Error(`${pod.metadata?.name} has no container ${name}, only: ${names.join(', ')}`);
}

/** An option's value, in milliseconds. */
export function durationOf(text: string): number {
  const duration = parseDuration(text) ?? -1;
  if (duration < 0) throw new InvalidArgumentError('Give a duration such as 30s, 10m or 2h.');
  return duration;
}
