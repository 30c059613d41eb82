/** Node's store: a folder with a file for each key. */

import { createHash, randomUUID } from "node:crypto";
import { link, mkdir, open, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { deserialize, serialize } from "node:v8";
import { InputError } from "../core/errors.ts";
import { sleep } from "../core/waiting.ts";
import { type Lock, SIGNING, type Store } from "./store.ts";

const DIGEST_BYTES = 32;
const LOCK_POLL_SECONDS = 0.2;
const HOLDER = `${process.pid} ${randomUUID()}`; // a restarted container's process has the same id

export class Folder implements Store {
  readonly #path: string;

  constructor(path: string) {
    this.#path = resolve(path);
  }

  async get<T>(key: string): Promise<T | undefined> {
    const file = await readFile(this.#file(key)).catch(passOver("ENOENT"));
    if (!file) return undefined;
    const content = file.subarray(DIGEST_BYTES);
    if (!digest(content).equals(file.subarray(0, DIGEST_BYTES))) {
      throw new InputError(`${this.#file(key)}: the file is damaged; restore it, or delete it`);
    }
    return structuredClone(deserialize(content)); // the copy's arrays have buffers of their own
  }

  async set(key: string, value: unknown): Promise<void> {
    const content = serialize(value);
    await rename(await this.#draft([digest(content), content]), this.#file(key));
    if (process.platform === "win32") return; // where a folder cannot be synced
    const folder = await open(this.#path);
    await folder.sync().finally(() => folder.close());
  }

  delete(key: string): Promise<void> {
    return rm(this.#file(key), { force: true });
  }

  async keys(prefix: string): Promise<string[]> {
    const names = (await readdir(this.#path).catch(passOver("ENOENT"))) ?? [];
    return names.map((name) => name.replaceAll("+", "/")).filter((key) => key.startsWith(prefix));
  }

  /** Node cannot store a key without exporting it, so only its file's mode protects it. */
  async signingKeys(name: string): Promise<CryptoKeyPair> {
    let stored = await this.get<JsonWebKey>(name);
    if (!stored) {
      const { privateKey } = await crypto.subtle.generateKey(SIGNING, true, ["sign"]);
      stored = await crypto.subtle.exportKey("jwk", privateKey);
      await this.set(name, stored);
    }
    const { kty, crv, x, y } = stored;
    return {
      privateKey: await crypto.subtle.importKey("jwk", stored, SIGNING, false, ["sign"]),
      publicKey: await crypto.subtle.importKey("jwk", { kty, crv, x, y }, SIGNING, true, []),
    };
  }

  /** Node has no file locks, so this is a file that names its holder. */
  async lock(name: string, signal: AbortSignal, onWait: () => void): Promise<Lock> {
    const [file, draft] = [this.#file(`locks/${name}`), await this.#draft([Buffer.from(HOLDER)])];
    try {
      while (!(await link(draft, file).then(() => true, passOver("EEXIST")))) {
        const holder = await readFile(file, "utf8").catch(passOver("ENOENT"));
        if (holder === undefined) continue;
        if (isAlive(holder)) {
          onWait();
          await sleep(LOCK_POLL_SECONDS, signal);
        } else await rm(file, { force: true });
      }
    } finally {
      await rm(draft);
    }
    return { isExclusive: true, release: () => rm(file, { force: true }) };
  }

  #file(key: string): string {
    return join(this.#path, key.replaceAll("/", "+"));
  }

  /** A new file that is complete and durable, ready to be given its name. */
  async #draft(parts: Uint8Array[]): Promise<string> {
    await mkdir(this.#path, { recursive: true, mode: 0o700 });
    const path = join(this.#path, `.${randomUUID()}`);
    await writeFile(path, Buffer.concat(parts), { mode: 0o600, flush: true });
    return path;
  }
}

function digest(content: Uint8Array): Buffer {
  return createHash("sha256").update(content).digest();
}

function passOver(code: string): (error: NodeJS.ErrnoException) => undefined {
  return (error) => {
    if (error.code !== code) throw error;
    return undefined;
  };
}

function isAlive(holder: string): boolean {
  const id = Number.parseInt(holder, 10);
  if (id === process.pid) return holder === HOLDER;
  try {
    return process.kill(id, 0); // signal 0 only asks
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === "EPERM";
  }
}
