import { once } from 'node:events';
import { chmodSync, closeSync, openSync, rmSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { text } from 'node:stream/consumers';
import type { Rehearsal } from './rehearsal.ts';

const ANSWER_MS = 60_000;
/** The doctor of an earlier version sends no word, and waits for a rehearsal. */
const WORD_MS = 2000;

/** What the hub can be asked, by the word that asks for it. None of them changes anything. */
export type Answers = Readonly<Record<string, () => object | Promise<object>>>;

/** By way of the open directory, because a socket's path may have only 107 bytes. */
function socketIn(directory: number): string {
  return `/proc/self/fd/${directory}/doctor.sock`;
}

/**
 * Reads one word from whoever connects, and answers in JSON. It is a file that only the hub's user can open, since
 * every hostNetwork pod can reach the admin port. Returns the function that stops it.
 */
export async function serveAnswers(rootDir: string, answers: Answers): Promise<() => void> {
  const path = socketIn(openSync(rootDir, 'r'));
  const answerTo = async (word: string): Promise<object> =>
    (Object.hasOwn(answers, word) && answers[word]?.()) || { problem: 'the hub is older than this command' };
  const server = createServer(async (socket) => {
    socket.on('error', () => socket.destroy()).unref();
    const [word] = await once(socket, 'data', { signal: AbortSignal.timeout(WORD_MS) }).catch(() => ['rehearsal']);
    const answer = await answerTo(String(word)).catch(({ message }: Error) => ({ problem: message }));
    socket.resume().end(JSON.stringify(answer));
  });
  rmSync(path, { force: true });
  await once(server.listen(path).unref(), 'listening');
  chmodSync(path, 0o600);
  return () => void server.close();
}

export async function askHub<T extends object>(rootDir: string, word: string, timeoutMs = ANSWER_MS): Promise<T> {
  const directory = openSync(rootDir, 'r');
  try {
    const socket = connect({ path: socketIn(directory), signal: AbortSignal.timeout(timeoutMs) });
    socket.write(word);
    const answer: T | { problem: string } = JSON.parse(await text(socket));
    if ('problem' in answer) throw new Error(answer.problem);
    return answer;
  } catch (error) {
    throw new Error((error as Error).message.replace(socketIn(directory), `${rootDir}/doctor.sock`));
  } finally {
    closeSync(directory);
  }
}

export function fetchRehearsal(rootDir: string): Promise<Rehearsal> {
  return askHub(rootDir, 'rehearsal');
}
