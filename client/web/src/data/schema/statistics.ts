/** Federated statistics: the sums from which a server pools each feature's mean and deviation. */

import type { Signature } from "../../core/bundle.ts";
import { InputError } from "../../core/errors.ts";
import { countOf, sizeOf } from "../../core/tensors.ts";
import { item, range } from "../sequences.ts";
import { measuresFeatures, measuresTarget, type Schema } from "../settings/schema.ts";
import type { RawData } from "../sources.ts";
import { type Features, inputFeatures, targetFeatures } from "./features.ts";

/** The fewest examples to send sums of. Sums over fewer would reveal too much about each. */
export const MIN_VALUES = 5;

/** For each feature or channel: how many values, their sum, and their summed squares about their own mean. */
export interface Moments {
  readonly counts: number[];
  readonly sums: number[];
  readonly squares: number[];
}

export interface Fraction {
  readonly numerator: bigint;
  readonly denominator: bigint;
}

/** The least and greatest value of each feature, and whether privacy protects an example or a whole site. */
export interface Bounds {
  readonly lows: readonly number[];
  readonly highs: readonly number[];
  readonly byExample: boolean;
}

/** One feature's values, example after example, with `positions` of them in each. NaN is missing. */
interface Series {
  readonly values: Float64Array;
  readonly positions: number;
}

/** A site's moments. Missing values do not count, and a feature that too few examples have gets zeros. */
export function measure(raw: RawData, schema: Schema, signature: Signature, least = MIN_VALUES): Moments {
  const moments: Moments = { counts: [], sums: [], squares: [] };
  for (const { values, positions } of measured(raw, schema, signature)) {
    let [count, examples, last] = [0, 0, -1];
    values.forEach((value, at) => {
      if (Number.isNaN(value)) return;
      const example = Math.floor(at / positions);
      [count, examples, last] = [count + 1, examples + Number(example !== last), example];
    });
    const sum = total(values, (value) => value);
    const isEnough = examples >= least;
    moments.counts.push(isEnough ? count : 0);
    moments.sums.push(isEnough ? sum : 0);
    moments.squares.push(isEnough ? total(values, (value) => (value - sum / count) ** 2) : 0);
  }
  return moments;
}

/** The moments as exact fractions that simply add up over sites, as secure aggregation needs. */
export function asSums({ counts, sums, squares }: Moments): Fraction[] {
  const aboutZero = squares.map((square, at): Fraction => {
    const [own, sum] = [exactly(square), exactly(item(sums, at))];
    const divisor = sum.denominator ** 2n * BigInt(Math.max(item(counts, at), 1));
    return {
      numerator: own.numerator * divisor + sum.numerator ** 2n * own.denominator,
      denominator: own.denominator * divisor,
    };
  });
  return [...counts.map(exactly), ...sums.map(exactly), ...aboutZero];
}

/** The sums to which a private run adds noise: of 1, u and 2u² − 1, where u is a value mapped to [−1, 1]. */
export function boundedSums(
  raw: RawData,
  schema: Schema,
  signature: Signature,
  bounds: Bounds,
): Float64Array {
  const { lows, highs, byExample } = bounds;
  const misfit = new InputError("the server's bounds do not fit the features");
  if (lows.length !== highs.length || !lows.every((low, at) => low < item(highs, at))) throw misfit;
  const sums = new Float64Array(3 * lows.length);
  let at = 0;
  for (const { values, positions } of measured(raw, schema, signature)) {
    const [low, high] = [item(lows, at), item(highs, at)];
    const units = values.map((value) => Math.min(Math.max((2 * value - low - high) / (high - low), -1), 1));
    for (const [power, term] of [() => 1, (u: number) => u, (u: number) => 2 * u * u - 1].entries()) {
      sums[power * lows.length + at] = total(units, term) / positions / (byExample ? 1 : countOf(raw.arrays));
    }
    at++;
  }
  if (at !== lows.length) throw misfit;
  return sums;
}

/** The schema with this data's own statistics, if each site standardizes by its own. */
export function forSite(raw: RawData, schema: Schema, signature: Signature): Schema {
  if (schema.standardize !== "site") return schema;
  const shared = { ...schema, standardize: true, mean: undefined };
  const { counts, sums, squares } = measure(raw, { ...shared, standardize_target: false }, signature, 1);
  const mean = sums.map((sum, at) => sum / Math.max(item(counts, at), 1));
  const std = squares.map((square, at) => {
    const deviation = Math.sqrt(square / Math.max(item(counts, at), 1));
    const isConstant = deviation <= 1e-12 * Math.abs(item(mean, at)); // nothing but rounding
    return isConstant ? 1 : Math.min(deviation, 3e38);
  });
  return { ...shared, mean, std };
}

/** What the schema awaits statistics of: the first input after `scale`, and then the target. */
function* measured({ arrays }: RawData, schema: Schema, signature: Signature): Generator<Series> {
  if (measuresFeatures(schema)) yield* apart(inputFeatures(arrays, schema, signature), schema.scale ?? 1);
  if (measuresTarget(schema)) yield* apart(targetFeatures(arrays, signature), 1);
}

function* apart({ values, shape, width, run }: Features, scale: number): Generator<Series> {
  for (const feature of range(width)) {
    const own = new Float64Array(values.length / width).map(
      (_, at) => Number(values[(Math.floor(at / run) * width + feature) * run + (at % run)]) * scale,
    );
    yield { values: own, positions: sizeOf(shape.slice(1)) / width };
  }
}

/** The sum of a term over the values that are there. Kahan's method keeps a constant feature constant. */
function total(values: Float64Array, term: (value: number) => number): number {
  let [sum, lost] = [0, 0];
  for (const value of values) {
    if (Number.isNaN(value)) continue;
    const next = term(value) - lost;
    lost = sum + next - sum - next;
    sum += next;
  }
  return sum;
}

function exactly(value: number): Fraction {
  if (!Number.isFinite(value)) throw new InputError("the features are too large to be summed");
  let [whole, denominator] = [value, 1n];
  while (!Number.isInteger(whole)) [whole, denominator] = [whole * 2, denominator * 2n];
  return { numerator: BigInt(whole), denominator };
}
