export const filteringSettings = {};
