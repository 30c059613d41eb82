import assert from "node:assert/strict";
import { test } from "node:test";
import { allows, decodeTask } from "../../src/core/task.ts";
import { task } from "./examples.ts";

test("what a client cannot do is declined by name", () => {
  for (const [keys, message] of [
    [{ novelty: 1 }, /novelty is unknown/],
    [{ local: { warp: 1 } }, /local.warp is unknown/],
    [{ clipping: { norm: 1, kind: "l1" } }, /clipping.kind is unknown/],
    [{ compression: { kind: "int4" } }, /compression.kind: .*int4/],
    [{ rule: { type: "other" } }, /rule.type/],
    [{ dp_sgd: { norm: 1 } }, /DP-SGD/],
    [{ clipping: { norm: 0 } }, /clipping.norm/],
    [{ local: { epochs: [3, 2] } }, /local.epochs/],
    [{ seed: 1.5 }, /cannot do/],
    [{ round: undefined }, /round/],
  ] as const) {
    assert.throws(() => task(keys), { name: "Declined", message });
  }
  assert.throws(() => decodeTask("{"), { name: "Declined" });
});

test("limits allow a first round, a repeated one, and others that are few and far enough apart", () => {
  const allowed = (count: number, round: number) =>
    allows({ most: 2, separation: 3 }, { count, lastRound: 4 }, round);
  assert.deepEqual([allowed(0, 1), allowed(2, 4), allowed(1, 7)], [true, true, true]);
  assert.deepEqual([allowed(1, 6), allowed(1, 3), allowed(2, 7)], [false, false, false]);
  assert.ok(allows({ separation: 1 }, { count: 99, lastRound: 4 }, 5));
});
