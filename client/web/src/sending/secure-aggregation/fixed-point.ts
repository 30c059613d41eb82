/** Fixed-point encoding of a training update, since secure aggregation can add only whole numbers. */

import type { Task } from "../../core/task.ts";
import { Failure } from "../../gen/federation_pb.ts";
import type { Packing } from "../codecs/packing.ts";
import { magnitude, roundToEven } from "../numbers.ts";
import { Withheld } from "../sender.ts";
import { type Update, weightOf } from "../update.ts";
import { type Encoding, Words } from "./words.ts";

const WIDER = 2 ** 30; // how much larger than a change a statistic or a scalar may be

/**
 * Encodes weight changes in 32 bits each, and then BatchNorm's statistics and other numbers in 64.
 *
 * Each value is multiplied by its client's weight, and counted in steps that leave room for the cohort.
 */
export function fixedPoint(task: Task, range: number, packing: Packing): Encoding {
  const { clipping, shares } = task;
  const measured = clipping ? (clipping.adaptive ? ["unclipped"] : []) : ["loss"];
  const whole = clipping ? Math.trunc : roundToEven; // so that a clipped update's norm cannot grow

  function apart({ packed, scalars }: Update): {
    narrow: Float32Array[];
    wide: Float32Array[];
    rest: number[];
  } {
    const vectors = packing.ordered(packing.unpack(packed));
    const changes = (at: number): number => packing.channels[at]?.changes ?? 0;
    return {
      narrow: vectors.map((vector, at) => vector.subarray(0, changes(at))),
      wide: vectors.map((vector, at) => vector.subarray(changes(at))),
      rest: measured.map((name) => scalars[name] ?? NaN),
    };
  }

  return {
    check(update) {
      const { narrow, wide, rest } = apart(update);
      const others = [...wide.map(magnitude), ...rest.map((sum) => Math.abs(sum) / weightOf(task, update))];
      const needed = Math.max(...narrow.map(magnitude), Math.max(...others) / WIDER);
      if (needed <= range) return;
      const cause = `the update needs a range of ${needed.toPrecision(3)}, and privacy.range is ${range}`;
      throw new Withheld(Failure.OUT_OF_RANGE, cause);
    },

    encode(update, { clients, totalWeight }) {
      // Shares of noise are whole on their grid. Any other step leaves room below 2³¹ for each client's rounding.
      const step = shares?.grid ?? (range * totalWeight) / (2 ** 31 - 1 - clients);
      const [{ narrow, wide, rest }, factor] = [apart(update), weightOf(task, update) / step];
      const changes = new Int32Array(narrow.reduce((size, { length }) => size + length, 0));
      let at = 0;
      for (const vector of narrow) for (const value of vector) changes[at++] = whole(value * factor);
      const others = wide.flatMap((vector) => Array.from(vector, (value) => whole(value * factor)));
      return new Words(
        changes,
        BigInt64Array.from([...others, ...rest.map((sum) => whole(sum / step))], BigInt),
      );
    },
  };
}
