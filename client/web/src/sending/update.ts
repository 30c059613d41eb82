/** `Update`: one client's answer to a task. */

import type { Task } from "../core/task.ts";
import type { Fraction } from "../data/index.ts";
import { gaussian } from "./privacy/noise.ts";

/** An answer in the form in which it travels unmasked. It is plain data, so it can be stored and sent again. */
export interface Update {
  readonly scalars: Readonly<Record<string, number>>;
  /** The bytes of its vectors, which only training has. */
  readonly packed: Uint8Array;
  /** What the task wants of an evaluation, or the features' sums. */
  readonly statistics: readonly (number | Fraction)[];
}

const NO_VECTORS = new Uint8Array(0);

/** The answer to an `evaluate` task, from the mean loss and the `vector` of a Tally. */
export function evaluationUpdate(
  examples: number,
  { loss, correct, labels }: { readonly loss: number; readonly correct: number; readonly labels: number },
  statistics: Iterable<number> = [],
): Update {
  const scalars = { examples, loss: loss * examples, correct, labels };
  return { scalars, packed: NO_VECTORS, statistics: [...statistics] };
}

/** The answer to a `measure` task: exact sums, or under `moments` bounded ones, to which this adds the noise. */
export function measurementUpdate(task: Task, sums: readonly Fraction[] | Float64Array): Update {
  if (!(sums instanceof Float64Array)) {
    if (task.moments) throw new TypeError("a private measurement takes bounded sums");
    return { scalars: {}, packed: NO_VECTORS, statistics: sums };
  }
  // One example moves each sum by at most 1.
  const deviation = (task.moments?.noise_multiplier ?? 0) * Math.sqrt(sums.length);
  return {
    scalars: {},
    packed: NO_VECTORS,
    statistics: [...sums].map((sum) => sum + deviation * gaussian()),
  };
}

/** How much an update counts in the cohort's mean. */
export function weightOf(task: Task, update: Update): number {
  return task.kind === "train" && task.weighted && !task.clipping ? (update.scalars.examples ?? 0) : 1;
}
