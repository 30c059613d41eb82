import assert from "node:assert/strict";
import { test } from "node:test";
import type { Wanted } from "../../src/core/task.ts";
import { Tally } from "../../src/metrics/index.ts";

const classes = (count: number) =>
  ({ kind: "classes", count, axis: 1, loss: "", output: "", target: "" }) as const;

function wanted(...statistics: string[]): Wanted {
  return { statistics, bins: 0, formulas: [], wholes: 0, reals: 0, optional: false };
}

test("an unknown statistic is declined by name, and so are too many numbers", () => {
  assert.throws(() => new Tally(classes(2), wanted("toString")), { name: "Declined", message: /"toString"/ });
  assert.throws(() => new Tally(classes(725), wanted("confusion")), {
    name: "Declined",
    message: /over 524288/,
  });
});

test("a batch whose labels are all ignored adds nothing, and runs no formula", async () => {
  const formulas = [() => assert.fail("it ran")];
  const tally = new Tally(classes(2), { ...wanted("confusion"), formulas: [new Uint8Array(0)] }, formulas);
  await tally.add(
    { values: Float32Array.of(1, 2), shape: [1, 2] },
    { values: BigInt64Array.of(-100n), shape: [1] },
  );
  assert.deepEqual(tally.vector, new Float64Array(7));
});
