import { createHash } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { writeAtomically } from '../../base/atomic-file.ts';
import type { Log } from '../../base/telemetry.ts';
import { pinsIn } from './bootstrap.ts';
import type { Credentials } from './credentials.ts';

/** A kubeconfig that is missing for less than this is being replaced. */
const MISSING_MS = 10_000;

/** What the node's credentials say about whose cache it is. */
export interface Membership {
  readonly nodeName: string;
  /** The pins of the cluster's CAs. Absent where the system's roots are used, and empty before discovery. */
  readonly authorities?: readonly string[];
  /** Once the credentials have gone, a hash of them: only the very same show that the node has not joined anew. */
  readonly departed?: string;
}

export interface MembershipOptions {
  /** Where the cache's membership is noted. */
  readonly file: string;
  readonly nodeName: string;
  readonly credentials: Credentials;
  readonly log: Log;
  /** Asks the server whether the cache is this node's after all, and discards it if not. Throws without an answer. */
  settleDoubt(): Promise<void>;
  /** The cache must not be served any longer. */
  onEnd(reason: string): void;
}

/**
 * Resolves once the cache is known to belong to the credentials, and then watches them. The files alone never cost the
 * cache: where they leave a doubt, the server decides.
 */
export async function holdMembership(options: MembershipOptions): Promise<void> {
  const { file, credentials, log, onEnd } = options;
  const { followed } = credentials;
  const current = (): Membership => membershipOf(options.nodeName, credentials.cluster.ca);
  const login = (): string => createHash('sha256').update(JSON.stringify(followed.login.credential)).digest('hex');
  let held = current();
  let noted = await readFile(file, 'utf8')
    .then((text): Membership | undefined => JSON.parse(text))
    .catch(() => undefined);
  if (noted && !(continues(noted, held) && (noted.departed ?? login()) === login())) await options.settleDoubt();

  let saving = Promise.resolve();
  const note = (membership: Membership): Promise<void> => {
    const text = JSON.stringify(membership);
    if (text === JSON.stringify(noted)) return saving;
    noted = membership;
    saving = saving
      .then(() => writeAtomically(file, text, { directoryMode: 0o700 }))
      .catch((error) => log.warn({ error }, 'cannot note which cluster the cache belongs to'));
    return saving;
  };
  const depart = async (): Promise<void> => {
    await note({ ...held, departed: login() });
    onEnd("the node's credentials are gone");
  };
  let departure: NodeJS.Timeout | undefined;
  const review = (): void => {
    if (followed.missing) {
      departure ??= setTimeout(depart, MISSING_MS).unref();
      return;
    }
    clearTimeout(departure);
    departure = undefined;
    if (continues(held, current())) {
      held = current();
      void note(held);
    } else onEnd("the node's credentials name none of the CAs that they did");
  };
  await note(held);
  followed.onReading = review;
  review();
}

export function membershipOf(nodeName: string, ca: string | undefined): Membership {
  return { nodeName, authorities: ca === undefined ? undefined : pinsIn(ca) };
}

/** A CA is rotated by way of a bundle with both, so each step has a CA in common with the one before. */
export function continues(before: Membership, now: Membership): boolean {
  if (before.nodeName !== now.nodeName) return false;
  if (!before.authorities?.length || !now.authorities) return true;
  return before.authorities.some((pin) => now.authorities?.includes(pin));
}
