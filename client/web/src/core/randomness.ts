/** Randomness as a function of (seed, purpose, ...), with the same bits as fedort/core/randomness.py. */

import { sha256 } from "@noble/hashes/sha2.js";

type Label = string | number | bigint;

/** Derive an independent 64-bit seed from a seed and a list of labels. */
export function derive(seed: Label | null, ...labels: Label[]): bigint {
  const text = `[${[seed, ...labels].map(asciiJson).join(",")}]`;
  return new DataView(sha256(new TextEncoder().encode(text)).buffer).getBigUint64(0, true);
}

/** A random permutation of 0 to `count` - 1: the stable order of PCG64's raw output. */
export function permutation(count: number, seed: Label, ...labels: Label[]): Uint32Array {
  const next = pcg64(derive(seed, ...labels));
  const [high, low] = [new Uint32Array(count), new Uint32Array(count)]; // BigInts are slow to compare
  for (let at = 0; at < count; at++) {
    const draw = next();
    high[at] = Number(draw >> 32n);
    low[at] = Number(BigInt.asUintN(32, draw));
  }
  const by = (half: Uint32Array, a: number, b: number): number => (half[a] ?? 0) - (half[b] ?? 0);
  return high.map((_, at) => at).sort((a, b) => by(high, a, b) || by(low, a, b) || a - b);
}

/** A value as Python's `json.dumps` writes it. */
function asciiJson(value: Label | null): string {
  if (typeof value !== "string") return String(value);
  const escaped = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[^ -~]/g, escaped);
}

const MULTIPLIER = 0x2360ed051fc65da44385df649fccf645n;

/** The generator that `numpy.random.PCG64(seed).random_raw` draws from. */
export function pcg64(seed: bigint): () => bigint {
  const words = seedSequence(seed);
  const joined = (...order: number[]): bigint =>
    order.reduce((value, at) => (value << 32n) | BigInt(words[at] ?? 0), 0n);
  const increment = BigInt.asUintN(128, (joined(5, 4, 7, 6) << 1n) | 1n);
  const stepped = (state: bigint): bigint => BigInt.asUintN(128, state * MULTIPLIER + increment);
  let state = stepped(increment + joined(1, 0, 3, 2));
  return () => {
    state = stepped(state);
    const folded = BigInt.asUintN(64, (state >> 64n) ^ state);
    const rotation = state >> 122n;
    return BigInt.asUintN(64, (folded >> rotation) | (folded << (64n - rotation)));
  };
}

/** The eight 32-bit words into which NumPy's `SeedSequence` spreads a seed. */
function seedSequence(seed: bigint): Uint32Array {
  const folded = (word: number): number => word ^ (word >>> 16);
  const hasher = (constant: number, multiplier: number) => (word: number) => {
    const mixed = word ^ constant;
    constant = Math.imul(constant, multiplier);
    return folded(Math.imul(mixed, constant));
  };
  const hashIn = hasher(0x43b0d7e5, 0x931e8875);
  const pool = Uint32Array.of(Number(BigInt.asUintN(32, seed)), Number(seed >> 32n), 0, 0).map(hashIn);
  for (const from of pool.keys()) {
    for (const [to, word] of pool.entries()) {
      if (to === from) continue;
      pool[to] = folded(Math.imul(0xca01f9dd, word) - Math.imul(0x4973f715, hashIn(pool[from] ?? 0)));
    }
  }
  return Uint32Array.of(...pool, ...pool).map(hasher(0x8b51f9dd, 0x58f38ded));
}
