import { MAX_SITE_NODES } from '../../kube/site.ts';
import { type Member, parseMember, SITE_PORT } from '../../site/members.ts';
import { address, kind, listOf, port, type Setting, toggle } from './kinds.ts';

const peer = kind('host:port', 'HOST:PORT or NAME/HOST:PORT, with an IPv6 address in brackets', (text) =>
  parseMember(text),
);
const leader = kind('name/host:port', "NAME/HOST:PORT, where NAME is the leader's node", (text) => {
  const member = parseMember(text);
  return member?.name ? member : undefined;
});

function bounded(setting: Setting<Member[]>): Setting<Member[]> {
  return {
    ...setting,
    parse(texts, dir): Member[] {
      const members = setting.parse(texts, dir);
      if (members.length > MAX_SITE_NODES)
        throw new Error(`it names ${members.length} hubs, and the limit is ${MAX_SITE_NODES}`);
      return members;
    },
  };
}

export const siteSettings = {
  sitePeers: bounded(
    listOf(
      peer,
      "The other hubs on this LAN; this one may be among them. Without it, the controller's roster of the pool.",
    ),
  ),
  siteLeaders: bounded(
    listOf(
      leader,
      'The hubs to read shared resources from, best first. Without it, those in the ConfigMap leader-hub-POOL.',
    ),
  ),
  serveFollowers: toggle('Serve the shared resources to any node that the API server lets read them.', false),
  nodeIp: address('Address of the port for other hubs. Without it, all addresses.'),
  multiplexerPort: port('Port for other hubs. It is open only while this one has peers, or leads.', SITE_PORT),
};
