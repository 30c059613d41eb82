/** `Tally`: the statistics that a task wants, in one vector. */

import type { Prediction } from "../core/bundle.ts";
import { Declined } from "../core/errors.ts";
import type { Wanted } from "../core/task.ts";
import { sizeOf, type Tensor } from "../core/tensors.ts";
import { logSoftmax, type Row, rowsOf, type TargetScale } from "./predictions.ts";
import { type Add, type Statistic, statisticsOf } from "./statistics.ts";

const MAX_SIZE = 2 ** 19; // of all of a site's statistics together

/**
 * Runs one of `wanted.formulas` on its inputs `output` and `target`, and gives its only output: a user's metric.
 * The target is int64 for classes and tokens, bool (as a Uint8Array) for labels, and otherwise float32.
 */
export type Formula = (output: Tensor<Float32Array>, target: Tensor) => Promise<number>;

/** Adds up the statistics of one batch after another. */
export class Tally {
  /** Counts, and then real numbers. With formulas, it ends in the rows, each sum, and each count of bad batches. */
  readonly vector: Float64Array;
  readonly #what: Prediction;
  readonly #statistics: readonly Statistic[];
  readonly #formulas: readonly Formula[];

  /** `formulas` has a function for each of those wanted. Throws Declined for what is unknown or too large. */
  constructor(what: Prediction, wanted: Wanted, formulas: readonly Formula[] = []) {
    if (formulas.length !== wanted.formulas.length)
      throw new TypeError("each wanted formula needs a function");
    const known = statisticsOf(what, wanted.bins);
    const statistics = [...new Set(wanted.statistics)].map((name) => {
      const statistic = known.get(name);
      if (statistic) return statistic;
      throw new Declined(`the server asks for a statistic that this client lacks: ${JSON.stringify(name)}`);
    });
    const size = statistics.reduce(
      (sum, { shape }) => sum + sizeOf(shape),
      formulas.length && 1 + 2 * formulas.length,
    );
    if (size > MAX_SIZE) throw new Declined(`the server's metrics would take over ${MAX_SIZE} numbers`);
    this.vector = new Float64Array(size);
    this.#what = what;
    this.#statistics = statistics.sort((a, b) => Number(b.isWhole) - Number(a.isWhole));
    this.#formulas = formulas;
  }

  /** Count a batch: the graph's `fedort/scores`, the target that it was fed, and the schema. */
  async add(scores: Tensor<Float32Array>, targets: Tensor, schema: TargetScale = {}): Promise<void> {
    const rows = rowsOf(this.#what, scores, targets, schema);
    if (rows.length === 0) return;
    let rest = this.vector;
    for (const { shape, count } of this.#statistics) {
      const add = adder(rest, shape);
      for (const row of rows) count(row, add);
      rest = rest.subarray(sizeOf(shape));
    }
    if (this.#formulas.length > 0) await this.#addFormulas(rows, adder(rest, [rest.length]));
  }

  async #addFormulas(rows: readonly Row[], add: Add): Promise<void> {
    const given = formulaInputs(this.#what.kind, rows);
    add([0], rows.length);
    for (const [at, formula] of this.#formulas.entries()) {
      const mean = await formula(...given);
      if (Number.isFinite(mean)) add([1 + at], mean * rows.length);
      else add([1 + this.#formulas.length + at]);
    }
  }
}

function adder(totals: Float64Array, shape: readonly number[]): Add {
  return (place, amount = 1) => {
    const at = place.reduce((flat, index, axis) => flat * (shape[axis] ?? 1) + index, 0);
    totals[at] = (totals[at] ?? 0) + amount;
  };
}

/** What a user's metric expects to see: probabilities or else the scores, and the truth. */
function formulaInputs(kind: Prediction["kind"], rows: readonly Row[]): Parameters<Formula> {
  const outputs = rows.flatMap(({ scores }) => {
    if (kind === "classes") return logSoftmax(scores).map(Math.exp);
    return kind === "labels" ? scores.map((logit) => 1 / (1 + Math.exp(-logit))) : scores;
  });
  const truth = rows.flatMap(({ targets }) => targets);
  const table = ({ length }: number[]): number[] => [rows.length, length / rows.length];
  const output = {
    values: Float32Array.from(outputs),
    shape: kind === "tokens" ? [rows.length] : table(outputs),
  };
  if (kind === "classes" || kind === "tokens") {
    return [output, { values: BigInt64Array.from(truth, BigInt), shape: [rows.length] }];
  }
  return [
    output,
    { values: kind === "labels" ? Uint8Array.from(truth) : Float32Array.from(truth), shape: table(truth) },
  ];
}
