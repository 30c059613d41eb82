/** Secret noise for differential privacy, from the platform's cryptographic generator. */

import { Declined } from "../../core/errors.ts";
import type { Clipping, Shares } from "../../core/task.ts";

// In steps of the grid. From here on, a sum of shares is a discrete Gaussian but for a term of e⁻²⁵⁰⁰.
const LEAST_DEVIATION = 16;

/**
 * The value plus Gaussian noise. With a `grid`, the noise is one share of a sum's, and discrete (Kairouz, Liu and
 * Steinke 2021). The value is then rounded towards zero, so that the rounding cannot lengthen a vector.
 */
export function withNoise(value: number, deviation: number, grid?: number): number {
  if (!grid) return value + deviation * gaussian();
  return (Math.trunc(value / grid) + (deviation ? discreteGaussian(deviation / grid) : 0)) * grid;
}

/** Decline a grid on which shares of noise would not add up to a discrete Gaussian, or could not be drawn. */
export function checkGrid({ noise, count_noise }: Clipping, { grid }: Shares): void {
  const fits = (steps: number): boolean => steps >= LEAST_DEVIATION && Number.isFinite(steps ** 3);
  if ([noise, count_noise].every((deviation) => deviation === 0 || fits(deviation / grid))) return;
  throw new Declined("a share of the distributed noise would not fit the grid of the secure sum");
}

/** A standard normal value, by Marsaglia's polar method. */
export function gaussian(): number {
  for (;;) {
    const [x, y] = [signed(), signed()];
    const square = x * x + y * y;
    if (square < 1) return x * Math.sqrt((-2 * Math.log(square)) / square);
  }
}

/**
 * A whole number n with a chance ∝ exp(−n²/2σ²), by rejection from a discrete Laplace distribution.
 *
 * That is Algorithm 3 of Canonne, Kamath and Steinke 2020, with its coins tossed in float64.
 */
export function discreteGaussian(deviation: number): number {
  const [scale, variance] = [Math.floor(deviation) + 1, deviation ** 2];
  for (;;) {
    const laplace = Math.floor(scale * exponential()) - Math.floor(scale * exponential());
    if (2 * variance * exponential() >= (Math.abs(laplace) - variance / scale) ** 2) return laplace;
  }
}

// These two take 64 bits and are never 0. Fewer bits would cut the tails short, since those come from near 0.
function signed(): number {
  return ((secretWord() | 0) * 2 ** 32 + secretWord() + 0.5) / 2 ** 63;
}

function exponential(): number {
  return -Math.log((secretWord() * 2 ** 32 + secretWord() + 0.5) / 2 ** 64);
}

const pool = new Uint32Array(2 ** 14); // the most that one call may fill
let left = 0;

function secretWord(): number {
  if (left === 0) left = crypto.getRandomValues(pool).length;
  return pool[--left] as number;
}
