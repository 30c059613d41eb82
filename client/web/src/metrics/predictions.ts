/** A model's scores beside the truth, with a row for each thing that it predicted. */

import type { Prediction } from "../core/bundle.ts";
import { sizeOf, type Tensor } from "../core/tensors.ts";

const IGNORED = -100; // the label of a token that has no loss, as in PyTorch

/** The keys of a schema that turn standardized values back into the target's own units. */
export interface TargetScale {
  readonly target_mean?: readonly number[];
  readonly target_std?: readonly number[];
}

/** One prediction. */
export interface Row {
  /** For each class, label or value: a logit, or a quantity in the target's units. A token has only its loss. */
  readonly scores: readonly number[];
  /** The class or token; each label as 0 or 1; each value; or a risk's time and event. */
  readonly targets: readonly number[];
}

/** The rows of a batch, as the model gave and took it. Ignored labels are left out. */
export function rowsOf(what: Prediction, scores: Tensor, targets: Tensor, scale: TargetScale): Row[] {
  if (what.kind === "tokens") {
    const next = along(targets, 1).flatMap((text) => text.slice(1).filter((token) => token !== IGNORED));
    return paired(
      column(scores),
      next.map((token) => [token]),
    );
  }
  const asRows = (tensor: Tensor): number[][] => (what.axis ? along(tensor, what.axis) : column(tensor));
  const asTruth = (rows: number[][]): number[][] =>
    rows.map((row) => row.map((value) => Number(value > 0.5)));
  const inUnits = (row: number[]): number[] =>
    row.map((value, at) => value * entry(scale.target_std, at, 1) + entry(scale.target_mean, at, 0));
  switch (what.kind) {
    case "classes": {
      // One logit for two classes becomes the second of two.
      if (!what.axis)
        return paired(
          column(scores).map((logit) => [0, ...logit]),
          asTruth(column(targets)),
        );
      const isKnown = ({ targets: [label = -1] }: Row): boolean => label >= 0 && label < what.count;
      return paired(asRows(scores), column(targets)).filter(isKnown);
    }
    case "labels":
      return paired(asRows(scores), asTruth(asRows(targets)));
    case "values":
      return paired(asRows(scores).map(inUnits), asRows(targets).map(inUnits));
    case "risk":
      return paired(asRows(scores), along(targets, 1));
  }
}

/** The class with the highest score. A tie goes to the earlier. */
export function chosen(scores: readonly number[]): number {
  return scores.reduce((best, score, at) => (score > (scores[best] ?? score) ? at : best), 0);
}

export function logSoftmax(scores: readonly number[]): number[] {
  const top = scores[chosen(scores)] ?? 0;
  const total = Math.log(scores.reduce((sum, score) => sum + Math.exp(score - top), 0));
  return scores.map((score) => score - top - total);
}

/** The log-odds of each class against the rest. */
export function logOdds(scores: readonly number[]): number[] {
  const best = chosen(scores);
  return logSoftmax(scores).map((log, at) => {
    if (at !== best) return log - Math.log1p(-Math.min(Math.exp(log), 0.5));
    // The best class's probability may round to 1, so its odds come from the others' scores.
    const others = scores.toSpliced(best, 1);
    const second = chosen(others);
    return (scores[best] ?? 0) - (others[second] ?? -Infinity) + (logSoftmax(others)[second] ?? 0);
  });
}

/** The lines of a tensor along one axis, in the row-major order of its other axes. */
function along({ values, shape }: Tensor, axis: number): number[][] {
  const [length = 1, ...inner] = shape.slice(axis);
  const stride = sizeOf(inner);
  return Array.from({ length: values.length / length }, (_, line) => {
    const start = Math.floor(line / stride) * length * stride + (line % stride);
    return Array.from({ length }, (_, at) => Number(values[start + at * stride]));
  });
}

function column({ values }: Tensor): number[][] {
  return along({ values, shape: [values.length, 1] }, 1);
}

function paired(scores: number[][], targets: number[][]): Row[] {
  return targets.map((own, at) => ({ scores: scores[at] ?? [], targets: own }));
}

/** A column's entry in a list that may have one entry for all. */
function entry(list: readonly number[] | undefined, at: number, otherwise: number): number {
  return list?.[at] ?? list?.[0] ?? otherwise;
}
