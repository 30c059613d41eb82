/** What a device needs of its storage: IndexedDB in a browser, and a folder in Node. */

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, utf8ToBytes } from "@noble/hashes/utils.js";

export const SIGNING = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" } as const;

export interface Lock {
  /** False where nothing can be locked, as on a plain http:// page. */
  readonly isExclusive: boolean;
  release(): Promise<void>;
}

/** Values by key. Each write is atomic, and has reached the disk when it resolves. */
export interface Store {
  get<T>(key: string): Promise<T | undefined>;
  set(key: string, value: unknown): Promise<void>;
  delete(key: string): Promise<void>;
  keys(prefix: string): Promise<string[]>;
  /** The key pair of this name, which is made and stored the first time. */
  signingKeys(name: string): Promise<CryptoKeyPair>;
  /** Take a lock that lasts until it is released or its holder dies. `onWait` is called if another has it. */
  lock(name: string, signal: AbortSignal, onWait: () => void): Promise<Lock>;
}

/** A part of a key that stands for any text, so that the server chooses no file's name. */
export function nameFor(...parts: unknown[]): string {
  return bytesToHex(sha256(utf8ToBytes(JSON.stringify(parts)))).slice(0, 24);
}

/** Delete the keys with a prefix, except those that are `spared`. */
export async function prune(store: Store, prefix: string, spared: readonly string[] = []): Promise<void> {
  for (const key of await store.keys(prefix)) {
    if (!spared.includes(key)) await store.delete(key);
  }
}
