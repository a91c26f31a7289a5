import { qualifiedName, type Resource } from '../kube/request.ts';
import {
  admits,
  matchesFields,
  parseFieldSelector,
  parseLabelSelector,
  type Selector,
  type Selectors,
} from '../kube/selectors.ts';
import { fields } from './fields.ts';
import type { RawObject } from './raw-object.ts';

const NAME = ['metadata.name'];
const NAMES = [...NAME, 'metadata.namespace'];

/** The fields by which the server selects, as far as the hub evaluates them. Any other resource has `NAMES`. */
const SELECTABLE = new Map<string, readonly string[]>([
  [
    'pods',
    [
      ...NAMES,
      ...['nodeName', 'restartPolicy', 'schedulerName', 'serviceAccountName', 'hostNetwork'].map((it) => `spec.${it}`),
      ...['phase', 'podIP', 'nominatedNodeName'].map((it) => `status.${it}`),
    ],
  ],
  ['services', [...NAMES, 'spec.clusterIP', 'spec.type']],
  ['secrets', [...NAMES, 'type']],
  ['nodes', [...NAME, 'spec.unschedulable']],
  ['namespaces', [...NAME, 'status.phase']],
  ['certificatesigningrequests.certificates.k8s.io', NAME],
  ['clustertrustbundles.certificates.k8s.io', NAME],
  ['resourceslices.resource.k8s.io', NAME],
]);

/** Undefined where a selector is malformed, or names a field that the hub cannot evaluate for this resource. */
export function matcher(resource: Resource, selectors: Selectors): ((object: RawObject) => boolean) | undefined {
  let byLabel: Selector;
  let byField: Selector;
  try {
    byLabel = parseLabelSelector(selectors.labelSelector);
    byField = parseFieldSelector(selectors.fieldSelector);
  } catch {
    return undefined;
  }
  const selectable = SELECTABLE.get(qualifiedName(resource)) ?? NAMES;
  if (!byField.every(({ key }) => selectable.includes(key))) return undefined;

  const byName = byField.filter(({ key }) => NAMES.includes(key));
  const byContent = byField.filter(({ key }) => !NAMES.includes(key));
  const content = fields(byContent.map(({ key }) => key));
  const matches = (object: RawObject): boolean =>
    (byName.length === 0 || matchesFields(byName, { metadata: object.meta })) &&
    byLabel.every((it) => admits(it, object.label(it.key))) &&
    (byContent.length === 0 || matchesFields(byContent, content.read(object)));
  const by = JSON.stringify([selectors.labelSelector, selectors.fieldSelector]);
  const [yes, no] = [true, false].map((matches) => ({ by, matches }));
  return (object) => {
    const known = object.selected?.by === by ? object.selected.matches : matches(object);
    object.selected = known ? yes : no;
    return known;
  };
}
