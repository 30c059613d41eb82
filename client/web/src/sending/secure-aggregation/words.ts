/** The whole numbers that a secure sum adds. */

import { concatBytes } from "@noble/hashes/utils.js";
import { bytesOf } from "../codecs/codec.ts";
import type { Update } from "../update.ts";

/** Turns an update into words. */
export interface Encoding {
  /** Throw Withheld unless every value fits, so that no sum can overflow. */
  check(update: Update): void;
  encode(update: Update, cohort: { readonly clients: number; readonly totalWeight: number }): Words;
}

/** Words of 32 bits, and then words of 64. Their arithmetic wraps around. */
export class Words {
  readonly narrow: Int32Array;
  readonly wide: BigInt64Array;

  constructor(narrow: Int32Array, wide: BigInt64Array) {
    this.narrow = narrow;
    this.wide = wide;
  }

  get byteLength(): number {
    return this.narrow.byteLength + this.wide.byteLength;
  }

  /** Add or subtract as many bytes, read as the same words. */
  add(mask: Uint8Array, sign: 1 | -1): void {
    const [{ narrow, wide }, view] = [this, new DataView(mask.buffer, mask.byteOffset)];
    for (let at = 0; at < narrow.length; at++)
      narrow[at] = (narrow[at] ?? 0) + sign * view.getInt32(4 * at, true);
    wide.forEach((word, at) => {
      wide[at] = word + BigInt(sign) * view.getBigInt64(narrow.byteLength + 8 * at, true);
    });
  }

  bytes(): Uint8Array {
    return concatBytes(bytesOf(this.narrow), bytesOf(this.wide));
  }
}
