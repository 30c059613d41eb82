/**
 * Top-k sparsification: the largest values as halves, and their indices in about ten bits each.
 *
 * An index's low byte is sent as it is, and the rest of it in unary (Elias–Fano).
 */

import { concatBytes } from "@noble/hashes/utils.js";
import { roundToEven } from "../numbers.ts";
import type { Codec } from "./codec.ts";
import { half } from "./half.ts";

export function topK(fraction: number): Codec {
  const keptOf = (size: number): number => Math.min(size, Math.max(1, roundToEven(fraction * size)));
  const markBytes = (size: number): number => Math.ceil((keptOf(size) + (size >> 8)) / 8);
  return {
    layout: (size) => [1, 3 * keptOf(size) + markBytes(size)],

    encode(vector, seed) {
      const places = largestPlaces(vector, keptOf(vector.length));
      const marks = new Uint8Array(markBytes(vector.length));
      places.forEach((place, at) => {
        const bit = (place >> 8) + at;
        marks[bit >> 3] = (marks[bit >> 3] ?? 0) | (1 << (bit & 7));
      });
      const values = Float32Array.from(places, (place) => vector[place] ?? 0);
      const { scales, body } = half.encode(values, seed);
      return { scales, body: concatBytes(body, Uint8Array.from(places), marks) };
    },

    decode(encoded, size) {
      const [kept, vector] = [keptOf(size), new Float32Array(size)];
      const values = half.decode(encoded, kept);
      const [lows, marks] = [encoded.body.subarray(2 * kept), encoded.body.subarray(3 * kept)];
      for (let bit = 0, at = 0; bit < 8 * marks.length; bit++) {
        if (!((marks[bit >> 3] ?? 0) & (1 << (bit & 7)))) continue;
        vector[((bit - at) << 8) | (lows[at] ?? 0)] = values[at] ?? 0;
        at++;
      }
      return vector;
    },
  };
}

/** The sorted indices of the largest values. Ties go to the earlier, so all machines agree. */
function largestPlaces(vector: Float32Array, count: number): number[] {
  const largest = vector
    .map(Math.abs)
    .sort()
    .subarray(vector.length - count);
  const [least = 0] = largest;
  let ties = largest.lastIndexOf(least) + 1;
  const places: number[] = [];
  vector.forEach((value, at) => {
    if (Math.abs(value) > least || (Math.abs(value) === least && ties-- > 0)) places.push(at);
  });
  return places;
}
