// A worker whose jest was killed would otherwise wait for ever, and keep its clusters and nodes alive. A listener for
// 'disconnect' would hold the channel open, and so the worker, at a normal end.
const parent = process.ppid;
setInterval(() => process.ppid === parent || process.exit(1), 1000).unref();
