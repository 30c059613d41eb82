/** A browser's store: an IndexedDB database, and Web Locks. */

import { del, get, promisifyRequest, set, type UseStore, update } from "idb-keyval";
import { FedortError } from "../core/errors.ts";
import { type Lock, SIGNING, type Store } from "./store.ts";

const VALUES = "values";

export class Database implements Store {
  readonly #name: string;
  #opened: Promise<IDBDatabase> | undefined;

  constructor(name: string) {
    this.#name = name;
  }

  get<T>(key: string): Promise<T | undefined> {
    return get<T>(key, this.#use);
  }

  set(key: string, value: unknown): Promise<void> {
    return set(key, value, this.#use);
  }

  delete(key: string): Promise<void> {
    return del(key, this.#use);
  }

  keys(prefix: string): Promise<string[]> {
    const range = IDBKeyRange.bound(prefix, `${prefix}\uffff`);
    return this.#use("readonly", async (values) =>
      (await promisifyRequest(values.getAllKeys(range))).map(String),
    );
  }

  async signingKeys(name: string): Promise<CryptoKeyPair> {
    let pair = await crypto.subtle.generateKey(SIGNING, false, ["sign"]);
    const storedOrNew = (stored?: CryptoKeyPair): CryptoKeyPair => {
      pair = stored ?? pair;
      return pair;
    };
    await update(name, storedOrNew, this.#use); // in one transaction, so that two tabs agree
    return pair;
  }

  lock(name: string, signal: AbortSignal, onWait: () => void): Promise<Lock> {
    if (!("locks" in navigator)) return Promise.resolve({ isExclusive: false, release: async () => {} });
    return new Promise((granted, failed) => {
      const request = (options: LockOptions): void => {
        const held: Promise<unknown> = navigator.locks.request(`${this.#name}/${name}`, options, (lock) => {
          if (!lock) {
            onWait();
            return request({ signal });
          }
          return new Promise<void>((end) => {
            const release = async (): Promise<void> => {
              end();
              await held;
            };
            granted({ isExclusive: true, release });
          });
        });
        held.catch(failed);
      };
      request({ ifAvailable: true });
    });
  }

  /** Like idb-keyval's own, but strict: by default a commit need not have reached the disk. */
  readonly #use: UseStore = async (mode, action) => {
    try {
      this.#opened ??= this.#open();
      const transaction = (await this.#opened).transaction(VALUES, mode, { durability: "strict" });
      return await action(transaction.objectStore(VALUES));
    } catch (cause) {
      throw new FedortError(`this browser cannot keep the device's state: ${cause}`, { cause });
    }
  };

  async #open(): Promise<IDBDatabase> {
    const request = indexedDB.open(this.#name);
    request.onupgradeneeded = () => request.result.createObjectStore(VALUES);
    const database = await promisifyRequest(request);
    database.onclose = database.onversionchange = () => {
      database.close();
      this.#opened = undefined; // a browser may close it while the tab sleeps
    };
    return database;
  }
}
