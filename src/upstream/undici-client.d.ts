/** The package's entry point also loads fetch, WebSocket and more, which cost 9 MB and are never used here. */
declare module 'undici/lib/dispatcher/client.js' {
  export { Client as default } from 'undici';
}
