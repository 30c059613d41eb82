/** L2 clipping that holds even after float32 rounding. */

import { DivergedError } from "../../core/errors.ts";

const MARGIN = 1 - 2 ** -20; // more than float32 can round a product up by

/** What to multiply the vectors by, so that together they are no longer than `norm`. */
export function shrinkage(vectors: readonly Float32Array[], norm: number): number {
  const squares = (vector: Float32Array): number => vector.reduce((sum, value) => sum + value * value, 0);
  const actual = Math.sqrt(vectors.reduce((sum, vector) => sum + squares(vector), 0));
  // No factor or noise would hide which values those are.
  if (!Number.isFinite(actual)) throw new DivergedError("training diverged: a weight became NaN or infinite");
  return actual <= norm ? 1 : Math.fround((MARGIN * norm) / actual);
}

/** Multiply a vector in place. */
export function scale(vector: Float32Array, factor: number): void {
  vector.forEach((value, at) => {
    vector[at] = value * factor;
  });
}
