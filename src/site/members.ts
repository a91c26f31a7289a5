import { isIP } from 'node:net';
import { type HostPort, hostPort } from '../base/net.ts';

export const SITE_PORT = 10269;

/** Another hub. One that has no name is whichever node answers at its address. */
export interface Member extends HostPort {
  readonly name?: string | undefined;
}

const MEMBER = /^(?:([a-z0-9][a-z0-9.-]{0,252})\/)?(?:([\w.-]+|\[[\da-f:.]+\])(?::(\d{1,5}))?|([\da-f:.]+))$/;

/** `NAME/HOST:PORT`, where the name and the port may be left out. Undefined for anything else. */
export function parseMember(text: string, defaultPort = SITE_PORT): Member | undefined {
  const [, name, given, portText, bareIpv6] = MEMBER.exec(text.trim().toLowerCase()) ?? [];
  const host = given?.replace(/^\[|\]$/g, '') ?? bareIpv6;
  const port = Number(portText ?? defaultPort);
  if (!host || (host.includes(':') && !isIP(host)) || port < 1 || port > 65535) return undefined;
  return { name, host, port };
}

/** The named members of a ConfigMap's list. */
export function parseMembers(text: string, port: number): Member[] {
  return text
    .split(/[,\n]/)
    .flatMap((entry) => parseMember(entry, port) ?? [])
    .filter(({ name }) => name !== undefined);
}

export function spellMember(member: Member): string {
  return `${member.name ? `${member.name}/` : ''}${hostPort(member)}`;
}
