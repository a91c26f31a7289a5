#!/usr/bin/env node
import { setFlagsFromString } from 'node:v8';

// Set here, before the rest is loaded, so that they hold however the command was started.
setFlagsFromString('--semi-space-growth-factor=1');
setFlagsFromString('--liftoff-only');

const { run } = await import('./program.ts');
await run(process.argv.slice(2));
