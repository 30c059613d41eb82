/** Turns a model's scores into class names, or values in the target's own units. */

import type { Prediction } from "../core/bundle.ts";
import { Declined } from "../core/errors.ts";
import { sizeOf, type Tensor } from "../core/tensors.ts";
import { doubles } from "./schema/conform.ts";
import { item, range } from "./sequences.ts";
import type { Label, Schema } from "./settings/schema.ts";

/** A model's answer for one example. */
export type Answer =
  | { readonly kind: "class"; readonly label: Label; readonly probabilities: number[] }
  | { readonly kind: "labels"; readonly labels: Label[]; readonly probabilities: number[] }
  | { readonly kind: "values"; readonly values: number[] };

/** An answer for each example, from scores as the loss reads them: logits, or standardized values. */
export function interpret(scores: Tensor, prediction: Prediction, schema: Schema): Answer[] {
  const { kind, count, is_dense } = prediction;
  if (kind === "tokens" || (is_dense && kind !== "values")) {
    throw new Declined("the model predicts at many positions of an example, so use its scores as they are");
  }
  const [values, width] = [doubles(scores.values), sizeOf(scores.shape.slice(1))];
  const { classes, target, target_mean: means = [0], target_std: deviations = [1] } = schema;
  return range(item(scores.shape, 0)).map((example): Answer => {
    const own = [...values.subarray(example * width, (example + 1) * width)];
    if (kind === "classes") {
      const logits = own.length < count ? [0, ...own] : own; // two classes may have one score
      const best = logits.reduce((most, logit, at) => (logit > item(logits, most) ? at : most), 0);
      const odds = logits.map((logit) => Math.exp(logit - item(logits, best)));
      const total = odds.reduce((sum, each) => sum + each);
      return {
        kind: "class",
        label: classes?.[best] ?? best,
        probabilities: odds.map((each) => each / total),
      };
    }
    if (kind === "labels") {
      const names = target?.length === width ? target : range(width);
      const probabilities = own.map((logit) => 1 / (1 + Math.exp(-logit)));
      return { kind, labels: names.filter((_, at) => item(own, at) > 0), probabilities };
    }
    const inUnits = (value: number, at: number): number =>
      value * item(deviations, at % deviations.length) + item(means, at % means.length);
    return { kind: "values", values: own.map(inUnits) };
  });
}
