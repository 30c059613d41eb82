/** Which examples go together: the holdout, each step's batch, and a batch's pieces. */

import type { Index } from "../core/bundle.ts";
import { permutation } from "../core/randomness.ts";
import { countOf, type Dataset, sizeOf, type Tensor, type Values } from "../core/tensors.ts";

type Seed = number | bigint;

/** The examples from `start` up to `end`, without a copy. */
export function slice(data: Dataset, start: number, end: number): Dataset {
  const count = Math.min(end, countOf(data)) - start;
  return mapRows(data, count, (values, width) => values.subarray(start * width, (start + count) * width));
}

/** These examples, in this order. */
export function take(data: Dataset, rows: Uint32Array): Dataset {
  return mapRows(data, rows.length, (values, width) => {
    const taken = new (values.constructor as new (length: number) => Values)(rows.length * width);
    const [from, to, size] = [bytesOf(values), bytesOf(taken), width * values.BYTES_PER_ELEMENT];
    for (const [at, row] of rows.entries()) to.set(from.subarray(row * size, (row + 1) * size), at * size);
    return taken;
  });
}

/** How many examples a client holds out: rounded half to even, and leaving at least one to train on. */
export function heldOutCount(examples: number, fraction: number): number {
  const exact = fraction * examples;
  const rounded = exact % 1 === 0.5 ? 2 * Math.round(exact / 2) : Math.round(exact);
  return Math.max(0, Math.min(rounded, examples - 1));
}

/** Each step's batch, shuffled afresh for each epoch. */
export function* shuffled(data: Dataset, size: number, seed: Seed, index: Index): Generator<Dataset, never> {
  const examples = countOf(data);
  for (let epoch = 0; ; epoch++) {
    const order = permutation(examples, seed, "epoch", epoch);
    for (let at = 0; at < examples; at += size) {
      // A last batch that is too short is filled up. Dropping it would change the number of steps.
      const isShort = examples - at < Math.min(size, index.smallest_batch ?? 1);
      yield take(data, isShort ? order.subarray(-size) : order.subarray(at, at + size));
    }
  }
}

/** Runs of so many examples, with where each starts. A last one that is too short joins the one before. */
export function* cuts(data: Dataset, size: number, index: Index): Generator<[Dataset, start: number]> {
  const examples = countOf(data);
  for (let start = 0, end = 0; start < examples; start = end) {
    end = examples - (start + size) < (index.smallest_batch ?? 1) ? examples : start + size;
    yield [slice(data, start, end), start];
  }
}

/** The pieces over which a batch's gradient is accumulated, each with its share of the loss. */
export function pieces(batch: Dataset, size: number, index: Index): [Dataset, share: number][] {
  const parts = [...cuts(batch, size, index)].map(([part]) => ({ part, weight: lossWeight(part, index) }));
  const total = parts.reduce((sum, { weight }) => sum + weight, 0) || 1;
  return parts.map(({ part, weight }) => [part, weight / total]);
}

/** What the loss of these examples is divided by: their number, or the weight of the labels that count. */
function lossWeight(batch: Dataset, { prediction: what, signature, settings }: Index): number {
  const field = signature.find(({ name }) => name === what?.target);
  const labels = field && batch[field.name];
  const countsLabels = what && ["cross-entropy", "focal", "next-token"].includes(what.loss);
  if (!(labels && countsLabels && (what.axis || what.is_dense))) return countOf(batch);
  const term = settings?.loss?.find(({ kind }) => kind === what.loss);
  const byClass = field.dtype === "int64" && term?.class_weights?.length ? term.class_weights : undefined;
  const width = sizeOf(labels.shape.slice(1));
  const skipped = field.shifted ? sizeOf(labels.shape.slice(2)) : 0; // the first position judges no other
  let total = 0;
  for (const [at, value] of labels.values.entries()) {
    const label = Number(value);
    if (at % width >= skipped && label !== field.ignored) total += byClass ? (byClass[label] ?? 0) : 1;
  }
  return total;
}

function mapRows(data: Dataset, count: number, rows: (values: Values, width: number) => Values): Dataset {
  const mapped = ({ values, shape: [, ...rest] }: Tensor): Tensor => ({
    values: rows(values, sizeOf(rest)),
    shape: [count, ...rest],
  });
  return Object.fromEntries(Object.entries(data).map(([name, tensor]) => [name, mapped(tensor)]));
}

function bytesOf(values: Values): Uint8Array {
  return new Uint8Array(values.buffer, values.byteOffset, values.byteLength);
}
