import assert from "node:assert/strict";
import { test } from "node:test";
import { type Index, Manifest, ParameterSplit } from "../../src/core/bundle.ts";
import { derive, permutation } from "../../src/core/randomness.ts";
import type { Dataset } from "../../src/core/tensors.ts";
import { cuts, heldOutCount, pieces, shuffled } from "../../src/engine/batches.ts";

const INDEX: Index = { manifest: { parameters: [] }, signature: [], files: {} };
const numbered = (count: number): Dataset => ({
  x: { values: BigInt64Array.from({ length: count }, (_, at) => BigInt(at)), shape: [count] },
});
const rows = ({ x }: Dataset): number[] => [...(x?.values ?? [])].map(Number);

test("seeds and shuffles are those of fedort/core/randomness.py", () => {
  assert.equal(derive(1, "é\x7f😀\n", 2), 12491606012353030394n);
  assert.equal(derive(2n ** 64n - 1n, "step", 1), 13385329751443436643n);
  assert.deepEqual([...permutation(10, 5, "a")], [2, 7, 0, 6, 1, 4, 9, 5, 3, 8]);
  assert.deepEqual(
    [...permutation(1000, 2n ** 63n + 5n, "epoch", 3).subarray(0, 6)],
    [396, 639, 742, 398, 323, 536],
  );
});

test("the holdout is rounded half to even, and leaves an example", () => {
  const counts = [heldOutCount(5, 0.5), heldOutCount(7, 0.5), heldOutCount(1, 0.9), heldOutCount(2, 0.9)];
  assert.deepEqual([...counts, heldOutCount(37, 0.2), heldOutCount(10, 0.05)], [2, 4, 0, 1, 7, 0]);
});

test("a last batch that is too short for BatchNorm is filled up, and a last piece is joined on", () => {
  const [index, order] = [{ ...INDEX, smallest_batch: 2 }, [...permutation(7, 1, "epoch", 0)]];
  const batches = shuffled(numbered(7), 3, 1, index);
  const epoch = [0, 1, 2].map(() => rows(batches.next().value));
  assert.deepEqual(epoch, [order.slice(0, 3), order.slice(3, 6), order.slice(4)]);
  assert.deepEqual(
    [...cuts(numbered(7), 3, index)].map(([part]) => rows(part).join()),
    ["0,1,2", "3,4,5,6"],
  );
});

test("a piece's share counts its labels by their classes' weights, and not the ignored or the first", () => {
  const index: Index = {
    ...INDEX,
    signature: [{ name: "y", dtype: "int64", shape: [3], target: true, ignored: -100, shifted: true }],
    prediction: { kind: "tokens", count: 2, loss: "next-token", output: "", target: "y", is_dense: true },
    settings: { loss: [{ kind: "next-token", class_weights: [1, 3] }] },
  };
  const y = { values: BigInt64Array.of(1n, 0n, -100n, 0n, 1n, 0n), shape: [2, 3] };
  assert.deepEqual(
    pieces({ y }, 1, index).map(([, share]) => share),
    [0.2, 0.8],
  );
});

test("personal parameters come out of the flat vector and go back into it", () => {
  const manifest = new Manifest([
    { name: "mean", shape: [1], role: "statistic" },
    { name: "head", shape: [2], role: "weight" },
    { name: "body", shape: [1, 2], role: "weight" },
  ]);
  const [split, whole] = [new ParameterSplit(manifest, ["head"]), Float32Array.of(0, 1, 2, 3, 4)];
  assert.deepEqual(split.apart(whole), [Float32Array.of(2, 3, 4), Float32Array.of(0, 1)]);
  assert.deepEqual(split.together(...split.apart(whole)), whole);
  assert.equal(split.shared.trainableSize, 2);
});
