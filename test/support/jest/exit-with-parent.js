// A worker whose jest was killed would otherwise wait for ever, and keep its clusters and nodes alive.
process.once('disconnect', () => process.exit(1));
