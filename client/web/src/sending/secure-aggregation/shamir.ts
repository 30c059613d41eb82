/** Shamir's secret sharing, for secrets of 32 bytes. */

import { bytesToNumberBE, numberToBytesBE, randomBytes } from "@noble/curves/utils.js";

export const SHARE_BYTES = 33;

const PRIME = 2n ** 256n + 297n;

/** Gives the share of each holder, counting from 0. Any `threshold` recover the secret, and fewer tell nothing. */
export function split(secret: Uint8Array, threshold: number): (holder: number) => Uint8Array {
  const random = (): bigint => bytesToNumberBE(randomBytes(64)) % PRIME; // so many that the bias is below 2⁻²⁵⁵
  const coefficients = [...Array.from({ length: threshold - 1 }, random), bytesToNumberBE(secret)];
  return (holder) => {
    const value = coefficients.reduce((sum, next) => (sum * BigInt(holder + 1) + next) % PRIME, 0n);
    return numberToBytesBE(value, SHARE_BYTES);
  };
}
