/** The privacy that a device's own noise gives. Without sampling, Gaussian mechanisms compose to one, exactly. */

import type { Task } from "../../core/task.ts";

/** 1/σ² for one task, in units of what one client can change. Gaussian mechanisms compose by its sum. */
export function precisionOf({ kind, clipping, moments }: Task): number {
  const deviations =
    kind === "train" && clipping
      ? [clipping.noise / clipping.norm, ...(clipping.adaptive ? [clipping.count_noise] : [])]
      : [moments?.noise_multiplier ?? 0];
  return deviations.reduce((sum, deviation) => sum + 1 / Math.max(deviation, 1e-9) ** 2, 0);
}

/** The least δ at which a Gaussian mechanism of this precision has this ε. Balle and Wang 2018, Theorem 8. */
export function gaussianDelta(precision: number, epsilon: number): number {
  const mu = Math.sqrt(precision);
  const [near, far] = [epsilon / mu - mu / 2, epsilon / mu + mu / 2];
  // δ = Φ(−near) − exp(ε)Φ(−far). The density at `near` is exp(ε) times that at `far`, so nothing overflows.
  const density = Math.exp((-near * near) / 2) / Math.sqrt(2 * Math.PI);
  const tail = density * millsRatio(Math.abs(near));
  return (near < 0 ? 1 - tail : tail) - density * millsRatio(far);
}

/** The normal distribution's upper tail over its density, for x ≥ 0. */
function millsRatio(x: number): number {
  let value = 0;
  if (x < 2) {
    for (let n = 99; n > 0; n -= 2) value = (x / n) * (1 + x * value); // x + x³/3 + x⁵/15 + …
    return Math.sqrt(Math.PI / 2) * Math.exp((x * x) / 2) - value;
  }
  for (let n = 200; n > 0; n--) value = n / (x + value); // Laplace's continued fraction
  return 1 / (x + value);
}
