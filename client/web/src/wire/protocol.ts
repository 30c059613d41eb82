/** Constants and conversions that both ends share. */

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, utf8ToBytes } from "@noble/hashes/utils.js";
import { InputError } from "../core/errors.ts";

export const VERSION = 1;
export const TASK_FORMAT = 2;
export const CHUNK_BYTES = 2 ** 20;
export const SMALLEST_CHUNK_BYTES = 2 ** 12;
export const MAX_OPEN_RUNS = 100;

const MAX_ID_LENGTH = 128;
const UNPRINTABLE = /(?! )[\p{C}\p{Z}]/gu;

/** The other side's words, made safe for a terminal or a log. */
export function printable(text: string): string {
  return text.slice(0, 1000).replace(UNPRINTABLE, " ");
}

export function jsonDigest(text: string): string {
  return text === "" || text === "{}" ? "" : bytesToHex(sha256(utf8ToBytes(text)));
}

/** Return a valid client id, or throw. Ids appear in logs, so they are short and printable. */
export function checkId(id: string): string {
  if (id && [...id].length <= MAX_ID_LENGTH && printable(id) === id) return id;
  const shown = JSON.stringify(id.slice(0, 200));
  throw new InputError(`a client id is 1 to ${MAX_ID_LENGTH} printable characters, not ${shown}`);
}
