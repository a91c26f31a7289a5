export const upstreamSettings = {};
