/** Encodes scores and the features' sums, whose numbers may have any size, so that they add up exactly. */

import type { Task } from "../../core/task.ts";
import type { Fraction } from "../../data/index.ts";
import { Failure } from "../../gen/federation_pb.ts";
import { roundToEven } from "../numbers.ts";
import { Withheld } from "../sender.ts";
import type { Update } from "../update.ts";
import { type Encoding, Words } from "./words.ts";

const SCALARS = ["examples", "loss", "correct", "labels"];
// A real number is 16 digits of 32 bits, 6 of them after the point. Each has a word of 64, so no sum overflows.
const [DIGITS, POINT] = [16, 192];
const LIMIT = 1n << BigInt(32 * DIGITS - 1);

/** Encodes counts in a word each, and other numbers in several. */
export function exactSums({ kind, wanted }: Task): Encoding {
  const { wholes = 0, reals = 0 } = wanted ?? {};

  function encode({ scalars, statistics }: Update): Words {
    if (statistics.length !== wholes + reals) {
      throw new Withheld(
        Failure.OUT_OF_RANGE,
        "the server expects another number of statistics than its task gives",
      );
    }
    const named = kind === "evaluate" ? SCALARS.map((name) => scalars[name] ?? NaN) : [];
    const counts = statistics.slice(0, wholes).map((count) => inUnits(count) >> BigInt(POINT));
    const others = [...named, ...statistics.slice(wholes)].map(inUnits).flatMap(digitsOf);
    return new Words(new Int32Array(0), BigInt64Array.from([...counts, ...others]));
  }

  return { check: encode, encode };
}

/** The nearest whole number of units of 2⁻¹⁹². */
function inUnits(value: number | Fraction): bigint {
  let units = LIMIT;
  if (typeof value !== "number") units = nearest(value.numerator << BigInt(POINT), value.denominator);
  else if (Number.isFinite(value * 2 ** POINT)) units = BigInt(roundToEven(value * 2 ** POINT));
  if (-LIMIT < units && units < LIMIT) return units;
  throw new Withheld(Failure.OUT_OF_RANGE, "a score or a sum is too large, or not finite");
}

/** The quotient by a positive divisor, with halves going to the even number. */
function nearest(dividend: bigint, divisor: bigint): bigint {
  if (dividend < 0n) return -nearest(-dividend, divisor);
  const [quotient, twiceLeft] = [dividend / divisor, 2n * (dividend % divisor)];
  return quotient + (twiceLeft === divisor ? quotient & 1n : BigInt(twiceLeft > divisor));
}

/** The lowest digit comes first, and the highest keeps the sign. */
function digitsOf(units: bigint): bigint[] {
  return Array.from({ length: DIGITS }, (_, at) => {
    const shifted = units >> BigInt(32 * at);
    return at < DIGITS - 1 ? BigInt.asUintN(32, shifted) : shifted;
  });
}
