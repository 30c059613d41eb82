import assert from "node:assert/strict";
import { test } from "node:test";
import { create } from "@bufbuild/protobuf";
import type { Task } from "../../src/core/task.ts";
import { Failure, Phase, PromptSchema } from "../../src/gen/federation_pb.ts";
import { Demands, decodeVector, evaluationUpdate, type Link } from "../../src/sending/index.ts";
import { Masker } from "../../src/sending/secure-aggregation/masker.ts";
import { Outdated } from "../../src/wire/retrying.ts";
import { MASKING, stages, task, update } from "./examples.ts";

const MASKED = task({ masking: MASKING });
const SCORE = { loss: 1, correct: 0, labels: 1 };
const OUT_OF_RANGE = { name: "Withheld", failure: Failure.OUT_OF_RANGE };

function sender(given: Task, link: Partial<Link> = {}) {
  const unexpected = () => assert.fail("the server was called");
  const whole = { upload: unexpected, report: unexpected, exchange: unexpected, ...link };
  return new Demands().sender(whole, given, stages(given).packing);
}

test("an update that could overflow the sum is withheld before any call", async () => {
  sender(MASKED).check(update(MASKED, [16, -16, 2 ** 34], 2 ** 34));
  for (const delta of [
    [0, -16.01, 0],
    [0, 0, 2 ** 35],
    [NaN, 0, 0],
    [0, 0, NaN],
  ]) {
    await assert.rejects(sender(MASKED).send(update(MASKED, delta)), OUT_OF_RANGE);
  }
  await assert.rejects(sender(MASKED).send(update(MASKED, [0, 0, 0], 2 ** 35)), OUT_OF_RANGE);
});

test("scores are withheld from a sum if there are none, or they do not fit it", () => {
  const scorer = sender(task({ kind: "evaluate", masking: MASKING, wanted: { reals: 1 } }));
  const check = (examples: number, statistics: number[]) =>
    scorer.check(evaluationUpdate(examples, SCORE, statistics));
  check(1, [2 ** 318]);
  assert.throws(() => check(0, [0]), { failure: Failure.DECLINED });
  for (const statistics of [[], [0, 0], [NaN], [-(2 ** 319)], [1e300]]) {
    assert.throws(() => check(1, statistics), OUT_OF_RANGE);
  }
});

test("a total weight that leaves no room for the update is declined", async () => {
  for (const totalWeight of [9, NaN, 2 ** 53]) {
    const exchange = async () => ({ refusal: "", prompt: create(PromptSchema, { totalWeight }) });
    await assert.rejects(sender(MASKED, { exchange }).send(update(MASKED)), /leaves no room/);
  }
});

test("a lease that ends is an error only until the masked vector has been delivered", async () => {
  function endingIn(last: Phase): Link {
    const [peer, common] = [new Masker(MASKING, 2), { clients: 2, totalWeight: 20 }];
    let sealed = new Uint8Array(0) as Uint8Array;
    return {
      upload: async () => {},
      report: async () => ({ refusal: "" }),
      async exchange({ phase = Phase.KEYS, keys }) {
        if (phase === last) throw new Outdated();
        if (keys)
          sealed = peer.share({ ...common, phase: 1, seat: 1, items: { 0: keys.slice(0, 64) } })[0] ?? sealed;
        const items = { 1: keys ? peer.keys.slice(0, 64) : sealed };
        return {
          refusal: "",
          prompt: create(PromptSchema, { ...common, phase: (phase + 1) as Phase, items }),
        };
      },
    };
  }
  await assert.rejects(sender(MASKED, endingIn(Phase.SHARES)).send(update(MASKED)), Outdated);
  for (const last of [Phase.VECTOR, Phase.UNMASKING])
    await sender(MASKED, endingIn(last)).send(update(MASKED));
});

test("a refusal is passed on in printable words", async () => {
  const refuse = async () => ({ refusal: "too\nlate" });
  for (const given of [task(), MASKED]) {
    const sent = sender(given, { upload: async () => {}, report: refuse, exchange: refuse }).send(
      update(given),
    );
    await assert.rejects(sent, { name: "Refused", message: "too late" });
  }
});

test("a private update that is not finite is never packed, and zeros can go in its place", () => {
  const clipped = task({ clipping: { norm: 1 } });
  assert.throws(() => update(clipped, [1, Infinity, 0]), { name: "DivergedError" });
  const [own, state] = [stages(clipped), { personal: Float32Array.of(1) }];
  assert.deepEqual(own.outgoing("ada", own.noChange(state), state), {
    update: { scalars: {}, packed: new Uint8Array(12), statistics: [] },
    kept: state,
  });
});

test("vectors of another size or encoding are refused", () => {
  assert.throws(() => update(task(), [1, 2]), /delta has 2 values, and needs 3/);
  assert.throws(
    () => decodeVector(new Uint8Array(12), "fp16", 2, 2),
    /have 12 bytes, and their layout has 8/,
  );
  assert.throws(() => decodeVector(new Uint8Array(6), "int8", 2, 2), { name: "Declined", message: /int8/ });
});
