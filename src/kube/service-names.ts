/** The names of the `kubernetes` Service. Some clients ask for one rather than for the address in their environment. */
export const SERVICE_NAMES = [
  'kubernetes',
  'kubernetes.default',
  'kubernetes.default.svc',
  'kubernetes.default.svc.cluster.local',
];
