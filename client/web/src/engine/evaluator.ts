/** The loss, accuracy and scores of given weights. */

import type { Bundle, Index } from "../core/bundle.ts";
import { derive } from "../core/randomness.ts";
import { countOf, type Dataset, sizeOf, type Tensor } from "../core/tensors.ts";
import { slice } from "./batches.ts";
import { batchValues, floatTensor, type Graph, numbers, parameterValues, type Values } from "./graph.ts";

const SCORES = "fedort/scores";
const TOTALS = ["fedort/loss_sums", "fedort/loss_counts", "fedort/correct", "fedort/labels"];
const VALUES_PER_INDEX = 128; // an integer input is usually looked up in a table, and grows
// The most examples and input values in a batch: usually, and where the loss needs the examples together.
const LIMITS = { examples: 256, values: 2 ** 19 };
const COUPLED_LIMITS = { examples: 8192, values: 2 ** 23 };

/** A model's mean loss on some data, and how many of the labels that it judged were right. */
export interface Score {
  readonly loss: number;
  readonly correct: number;
  readonly labels: number;
}

/** A graph that takes the bundle's parameters, and the weights to give it. */
export interface Weighted {
  readonly graph: Graph;
  readonly bundle: Pick<Bundle, "index" | "manifest">;
  readonly weights: Float32Array;
}

/** Called after each batch, with its scores if the graph has any. */
export type OnScores = (batch: Dataset, scores?: Tensor<Float32Array>) => Promise<void>;

/** The loss as if all the data were one batch, whatever its class weights or ignored labels. */
export async function score(model: Weighted, data: Dataset, onBatch?: OnScores): Promise<Score> {
  const hasScores = model.graph.outputs.includes(SCORES);
  let totals: number[][] = [];
  for await (const [batch, outputs] of inBatches(model, data, hasScores ? [...TOTALS, SCORES] : TOTALS)) {
    totals = TOTALS.map((name, which) =>
      numbers(outputs, name).map((x, at) => x + (totals[which]?.[at] ?? 0)),
    );
    await onBatch?.(batch, hasScores ? floatTensor(outputs, SCORES) : undefined);
  }
  const [sums = [], counts = [], [correct = 0] = [], [labels = 0] = []] = totals; // each term has a sum and a count
  return { loss: sums.reduce((loss, sum, term) => loss + sum / (counts[term] || 1), 0), correct, labels };
}

/** The scores of all the examples: logits, or standardized values. */
export async function scoresOf(model: Weighted, data: Dataset): Promise<Tensor<Float32Array>> {
  const parts: Tensor<Float32Array>[] = [];
  for await (const [, outputs] of inBatches(model, data, [SCORES])) parts.push(floatTensor(outputs, SCORES));
  const values = new Float32Array(parts.reduce((size, part) => size + part.values.length, 0));
  let [offset, rows] = [0, 0];
  for (const part of parts) {
    values.set(part.values, offset);
    [offset, rows] = [offset + part.values.length, rows + (part.shape[0] ?? 1)];
  }
  return { values, shape: [rows, ...(parts[0]?.shape.slice(1) ?? [])] };
}

async function* inBatches(
  { graph, bundle: { index, manifest }, weights }: Weighted,
  data: Dataset,
  outputs: readonly string[],
): AsyncGenerator<[Dataset, Values]> {
  const [parameters, size] = [parameterValues(manifest, weights), batchSize(data, index)];
  for (let at = 0; at < countOf(data); at += size) {
    const batch = slice(data, at, at + size);
    const arrays = batchValues(batch, index.signature, derive(0, "evaluate", at));
    yield [batch, await graph.run([parameters, arrays], outputs)];
  }
}

function batchSize(data: Dataset, { couples_examples: isCoupled }: Index): number {
  const cost = ({ values, shape }: Tensor): number =>
    sizeOf(shape.slice(1)) *
    (values instanceof Float32Array || values instanceof Float64Array ? 1 : VALUES_PER_INDEX);
  const values = Object.values(data).reduce((sum, tensor) => sum + cost(tensor), 0);
  const [most, examples] = [isCoupled ? COUPLED_LIMITS : LIMITS, countOf(data)];
  const size = Math.max(1, Math.min(most.examples, Math.floor(most.values / values)));
  // Where the loss couples examples, a small last batch would score otherwise.
  return isCoupled && examples > size ? Math.ceil(examples / Math.ceil(examples / size)) : size;
}
