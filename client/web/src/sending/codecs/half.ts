/** IEEE half precision, under one power of two that keeps it from overflowing. */

import { magnitude, roundToEven } from "../numbers.ts";
import { bytesOf, type Codec } from "./codec.ts";

const TOP = 15; // the largest value is scaled to just below 2¹⁵, so that few others are subnormal
// The gap between neighbouring halves, by their exponent's bits. The last stands for infinity and NaN.
const GAPS = Array.from({ length: 31 }, (_, exponent) => 2 ** (Math.max(exponent, 1) - 25));

export const half: Codec = {
  layout: (size) => [1, 2 * size],

  encode(vector) {
    const largest = magnitude(vector);
    const scale = 2 ** Math.max(-126, (largest ? exponentOf(largest) + 1 : 0) - TOP);
    const halves = new Uint16Array(vector.length).map((_, at) => toHalf((vector[at] ?? 0) / scale));
    return { scales: Float32Array.of(scale), body: bytesOf(halves) };
  },

  decode({ scales: [scale = 0], body }, size) {
    const view = new DataView(body.buffer, body.byteOffset);
    return new Float32Array(size).map((_, at) => fromHalf(view.getUint16(2 * at, true)) * scale);
  },
};

const scratch = new DataView(new ArrayBuffer(8));

/** ⌊log₂|value|⌋, exactly. */
function exponentOf(value: number): number {
  scratch.setFloat64(0, value);
  return ((scratch.getUint16(0) >> 4) & 0x7ff) - 1023;
}

/** The bits of the nearest half. Float16Array would do it, but is too new to rely on. */
function toHalf(value: number): number {
  const sign = value < 0 || Object.is(value, -0) ? 0x8000 : 0;
  const exponent = Math.max(exponentOf(value) + 15, 1);
  // The leading bit of the significand, and any carry from rounding, add to the exponent.
  return sign | (((exponent - 1) << 10) + roundToEven(Math.abs(value) / (GAPS[exponent] ?? NaN)));
}

function fromHalf(bits: number): number {
  const exponent = (bits >> 10) & 31;
  const size = ((bits & 1023) + (exponent ? 1024 : 0)) * (GAPS[exponent] ?? NaN);
  return bits & 0x8000 ? -size : size;
}
