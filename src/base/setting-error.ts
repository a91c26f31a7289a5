/** A wrong setting. The command prints the message, one line that names the setting, and exits with code 2. */
export class SettingError extends Error {
  override readonly name = 'SettingError';
}
