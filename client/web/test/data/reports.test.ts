/** What a person is told: the summary of their data, and the model's answers. */

import assert from "node:assert/strict";
import { test } from "node:test";
import type { Prediction } from "../../src/core/bundle.ts";
import { interpret, readData, type Schema } from "../../src/data/index.ts";

test("the summary has what was read, and what was left out", async () => {
  const file = new File(["id;age;sex;y\n1;40,5;F;ill\n2;;M;ill\n3;70;X;well\n4;20;F;\n"], "ward.csv");
  const { summary } = await readData(
    file,
    {
      features: ["age", "sex"],
      target: ["y"],
      classes: ["well", "ill"],
      categories: { sex: ["F", "M"] },
      missing: "mean",
      standardize: true,
    },
    [
      { name: "x", dtype: "float32", shape: [3] },
      { name: "target", dtype: "int64", shape: [], target: true, low: 0, high: 1 },
    ],
  );
  assert.equal(summary.form, "text in utf-8, separated by semicolons, with its header in row 1");
  assert.equal(summary.examples, 3);
  assert.deepEqual(summary.ranges[0], { name: "age", isTarget: false, least: 40.5, most: 70 });
  assert.deepEqual(summary.classes, [
    { name: "well", count: 1 },
    { name: "ill", count: 2 },
  ]);
  assert.deepEqual(summary.preview?.used, [false, true, true, true]);
  assert.deepEqual(summary.preview?.rows[0], ["1", "40,5", "F", "ill"]);
  assert.deepEqual(summary.notes, [
    "Columns not used: id",
    "Rows dropped for a missing value: 1 of 4",
    "Missing values filled in: 1",
    'Values of sex outside its categories (F, M), read as zeros: 1 of 3 ("X")',
  ]);
});

function answer(kind: Prediction["kind"], count: number, scores: number[], schema: Schema): unknown {
  const tensor = { values: Float64Array.from(scores), shape: [1, scores.length] };
  return interpret(tensor, { kind, count, loss: "", output: "", target: "" }, schema)[0];
}

test("scores become class names, labels, or values in the target's units", () => {
  assert.deepEqual(answer("classes", 3, [0, 1000, 1000], { classes: ["a", "b", "c"] }), {
    kind: "class",
    label: "b",
    probabilities: [0, 0.5, 0.5],
  });
  assert.deepEqual(answer("classes", 2, [1000], {}), { kind: "class", label: 1, probabilities: [0, 1] });
  assert.deepEqual(answer("labels", 2, [0, 1000], { target: ["a", "b"] }), {
    kind: "labels",
    labels: ["b"],
    probabilities: [0.5, 1],
  });
  assert.deepEqual(answer("values", 2, [1, -1], { target_mean: [10, 20], target_std: [2] }), {
    kind: "values",
    values: [12, 18],
  });
  assert.throws(() => answer("tokens", 2, [0, 0], {}), { name: "Declined" });
});
