/** Makes clients of the server that this page came from, wherever a proxy has put it. */

import { Client, type ClientOptions } from "../src/index.ts";

export const SERVER = new URL(".", location.href);

const PATIENCE = 20_000; // milliseconds

export function connect(options: ClientOptions): Client {
  return new Client(SERVER, { worker: new URL("worker.js", SERVER), ...options });
}

/** One of the server's JSON documents. */
export async function fetched<T>(name: string): Promise<T> {
  const response = await fetch(new URL(name, SERVER), { signal: AbortSignal.timeout(PATIENCE) });
  if (!response.ok) throw new Error(`the server answered ${response.status} for ${name}`);
  return response.json();
}
