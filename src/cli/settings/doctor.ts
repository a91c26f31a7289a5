import { toggle } from './kinds.ts';

export const doctorSettings = {
  annotateNode: toggle(
    "Keep the hub's version, and whether the pods would start after an offline reboot, in the Node's annotation outpost/verdict.",
    false,
  ),
};
