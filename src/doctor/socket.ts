import { once } from 'node:events';
import { chmodSync, closeSync, openSync, rmSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { text } from 'node:stream/consumers';
import type { Rehearsal } from './rehearsal.ts';

const ANSWER_MS = 60_000;

/** By way of the open directory, because a socket's path may have only 107 bytes. */
function socketIn(directory: number): string {
  return `/proc/self/fd/${directory}/doctor.sock`;
}

/**
 * Gives a rehearsal to whoever connects, and reads nothing. It is a file that only the hub's user can open, since every
 * hostNetwork pod can reach the admin port. Returns the function that stops it.
 */
export async function serveRehearsals(rootDir: string, rehearse: () => Promise<Rehearsal>): Promise<() => void> {
  const path = socketIn(openSync(rootDir, 'r'));
  const server = createServer(async (socket) => {
    socket.on('error', () => socket.destroy()).unref();
    const answer = await rehearse().catch(({ message }: Error) => ({ problem: message }));
    socket.resume().end(JSON.stringify(answer));
  });
  rmSync(path, { force: true });
  await once(server.listen(path).unref(), 'listening');
  chmodSync(path, 0o600);
  return () => void server.close();
}

export async function fetchRehearsal(rootDir: string): Promise<Rehearsal> {
  const directory = openSync(rootDir, 'r');
  try {
    const socket = connect({ path: socketIn(directory), signal: AbortSignal.timeout(ANSWER_MS) });
    const answer: Rehearsal | { problem: string } = JSON.parse(await text(socket));
    if ('problem' in answer) throw new Error(answer.problem);
    return answer;
  } catch (error) {
    throw new Error((error as Error).message.replace(socketIn(directory), `${rootDir}/doctor.sock`));
  } finally {
    closeSync(directory);
  }
}
