/**
 * Three commands of TPM 2.0, sent to the kernel's resource manager. No program is common enough to do it instead:
 * systemd-creds needs systemd 250 and optional libraries, and in 252 cannot decrypt what is bound to no PCR.
 */
import { closeSync, constants, openSync, readSync, writeSync } from 'node:fs';

export const TPM_DEVICE = '/dev/tpmrm0';

const TAG = { noSessions: '8001', sessions: '8002' };
const COMMAND = { createPrimary: '00000131', hmac: '00000155', flushContext: '00000165' };
const OWNER_HIERARCHY = '40000001';
const SHA256 = '000b';
const EMPTY = '0000';
const NO_PCRS = '00000000';
/** Nine bytes: the password session, with no nonce, no attributes and no password. */
const NO_PASSWORD = `0000000940000009${EMPTY}00${EMPTY}`;
/** fixedTPM, fixedParent, sensitiveDataOrigin, userWithAuth, sign; and noDA, so that power cuts never lock it out. */
const ATTRIBUTES = '00040472';
/** A keyed hash with no policy, for HMAC-SHA256. */
const TEMPLATE = `0008${SHA256}${ATTRIBUTES}${EMPTY}0005${SHA256}`;
const HEADER_BYTES = 10;
const MAX_RESPONSE_BYTES = 4096;

/** 32 bytes that only this TPM computes from `salt`: the same after any reboot or update, until the TPM is cleared. */
export function tpmSecret(salt: Buffer): Buffer {
  const device = openSync(TPM_DEVICE, constants.O_RDWR | constants.O_NOCTTY);
  try {
    const input = sized(salt.toString('hex'));
    const key = [sized(EMPTY + EMPTY), sized(TEMPLATE + input), EMPTY, NO_PCRS];
    const created = send(device, TAG.sessions, COMMAND.createPrimary, OWNER_HIERARCHY, NO_PASSWORD, ...key);
    const handle = created.toString('hex', 0, 4);
    const answer = send(device, TAG.sessions, COMMAND.hmac, handle, NO_PASSWORD, input, SHA256);
    send(device, TAG.noSessions, COMMAND.flushContext, handle);
    // After the size of the parameters, and the digest's own.
    return answer.subarray(6, 6 + answer.readUInt16BE(4));
  } finally {
    closeSync(device);
  }
}

/** Takes hexadecimal, and returns what follows the response's header. */
function send(device: number, tag: string, ...fields: string[]): Buffer {
  const command = Buffer.from(`${tag}00000000${fields.join('')}`, 'hex');
  command.writeUInt32BE(command.length, 2);
  writeSync(device, command);
  const response = Buffer.alloc(MAX_RESPONSE_BYTES);
  const length = readSync(device, response);
  if (length < HEADER_BYTES) throw new Error('the TPM does not answer');
  const code = response.readUInt32BE(6);
  if (code !== 0) throw new Error(`the TPM refuses with code 0x${code.toString(16)}`);
  return response.subarray(HEADER_BYTES, length);
}

function sized(hex: string): string {
  return (hex.length / 2).toString(16).padStart(4, '0') + hex;
}
