// forward.js FROM TO: passes connections on. Each end is a loopback port or a Unix socket, which crosses namespaces.
import { connect, createServer } from 'node:net';
import { pipeline } from 'node:stream';

const [from, to] = process.argv.slice(2).map((end) => ({
  allowHalfOpen: true,
  noDelay: true,
  ...(end.startsWith('/') ? { path: end } : { host: '127.0.0.1', port: Number(end) }),
}));

createServer(from, (client) => pipeline(client, connect(to), client, () => {})).listen(from, () =>
  console.log('ready'),
);
