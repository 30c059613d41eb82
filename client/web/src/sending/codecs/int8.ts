/** 8-bit quantization in blocks, with stochastic rounding so that it is unbiased. Alistarh et al. 2017. */

import { pcg64 } from "../../core/randomness.ts";
import { magnitude } from "../numbers.ts";
import { bytesOf, type Codec } from "./codec.ts";

const BLOCK = 1024; // values that share a scale

export const int8: Codec = {
  layout: (size) => [Math.ceil(size / BLOCK), size],

  encode(vector, seed) {
    const scales = new Float32Array(Math.ceil(vector.length / BLOCK)).map(
      (_, block) => magnitude(vector.subarray(block * BLOCK, (block + 1) * BLOCK)) / 127,
    );
    const draws = new Uint16Array(new BigUint64Array(Math.ceil(vector.length / 4)).map(pcg64(seed)).buffer);
    const levels = new Int8Array(vector.length).map((_, at) => {
      // Each step is rounded to float32, so that the bytes are a Python device's.
      const level = Math.fround((vector[at] ?? 0) / (scales[Math.floor(at / BLOCK)] || 1));
      const jittered = Math.fround(level + ((draws[at] ?? 0) + 0.5) / 2 ** 16);
      return Math.max(-127, Math.min(Math.floor(jittered), 127));
    });
    return { scales, body: bytesOf(levels) };
  },

  decode({ scales, body }, size) {
    const levels = new Float32Array(new Int8Array(body.buffer, body.byteOffset, size));
    return levels.map((level, at) => level * (scales[Math.floor(at / BLOCK)] ?? 0));
  },
};
