import type { Encoding } from '../../wire/encoding.ts';
import { matcher } from '../../wire/matching.ts';
import { METADATA_ONLY, type RawObject, type TypeMeta } from '../../wire/raw-object.ts';
import type { Content } from '../views/content.ts';
import { keyOf, type Scope } from '../views/scope.ts';
import type { Form } from '../views/subject.ts';
import type { ViewHead } from '../views/view.ts';

/** How a view's objects become the answer to a question that is the same or narrower. */
export interface Selection {
  readonly scope: Scope;
  readonly encoding: Encoding;
  readonly type: TypeMeta;
  readonly listType: TypeMeta;
  includes(key: string, object: RawObject): boolean;
  shape(object: RawObject): RawObject;
}

const METADATA_FIELDS = /^(metadata\.[^,]*,?)*$/;

/** Undefined where the hub cannot evaluate what the question adds. The view's scope must cover the question's. */
export function select(head: ViewHead, scope: Scope, form: Form): Selection | undefined {
  const { subject, type } = head;
  const reshaped = form !== subject.form;
  if (!type || !subject.encoding || (reshaped && (form !== 'metadata' || subject.form !== 'objects'))) return undefined;
  // What the server has applied already needs no evaluating, so it may be anything.
  const labelSelector = scope.labelSelector === subject.scope.labelSelector ? '' : scope.labelSelector;
  const fieldSelector = scope.fieldSelector === subject.scope.fieldSelector ? '' : scope.fieldSelector;
  if (subject.form === 'metadata' && !METADATA_FIELDS.test(fieldSelector)) return undefined;
  const matches =
    labelSelector || fieldSelector ? matcher(scope, { labelSelector, fieldSelector }) : (): boolean => true;
  if (!matches) return undefined;
  const prefix = keyOf({ namespace: scope.namespace, name: '' });
  const shapedType = reshaped ? METADATA_ONLY : type;
  return {
    scope,
    encoding: subject.encoding,
    type: shapedType,
    listType: { apiVersion: shapedType.apiVersion, kind: (!reshaped && head.listKind) || `${shapedType.kind}List` },
    includes: (key, object) =>
      key.startsWith(prefix) && (scope.name === '' || object.meta.name === scope.name) && matches(object),
    shape: (object) => (reshaped ? object.metadataOnly() : object),
  };
}

/** The objects that a list would have. */
export function selected(content: Content, selection: Selection | undefined): RawObject[] {
  return content.entries().flatMap(([key, object]) => (selection?.includes(key, object) ? object : []));
}
