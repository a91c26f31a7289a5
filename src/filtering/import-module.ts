/** The bundled program is a script, which cannot import, so it has this file, built apart, do that. */
export function importModule(url: string): Promise<object> {
  return import(url);
}
