import assert from "node:assert/strict";
import { test } from "node:test";
import { type DemandOptions, Demands, type Link, NOTHING_SPENT } from "../../src/sending/index.ts";
import { decodeJob } from "../../src/wire/job.ts";
import { MASKING, stages, task } from "./examples.ts";

const job = (keys: object = {}) => decodeJob(JSON.stringify({ id: "run", ...keys }));
const declined = (message: RegExp) => ({ name: "Declined", message });
const LOCAL = { maxEpsilon: 2, localNoise: true };
const MOMENTS = { lows: [0], highs: [1], by_example: false, noise_multiplier: 1 };

test("demands that could protect nothing are refused", () => {
  const options = [
    { minCohort: 1 },
    { minCohort: NaN },
    { maxEpsilon: 0 },
    { maxDelta: 1 },
    { localNoise: true },
  ];
  for (const given of options) assert.throws(() => new Demands(given), { name: "InputError" });
});

test("a job is declined if its terms fall short", () => {
  const enough = { secure_aggregation: true, epsilon: 2, delta: 1e-5, local_noise: true };
  const demands = new Demands({ ...LOCAL, minCohort: 3 });
  demands.checkJob(job(enough));
  for (const [keys, message] of [
    [{ secure_aggregation: false }, /without secure aggregation/],
    [{ epsilon: null }, /states no differential privacy/],
    [{ epsilon: 2.01 }, /ε = 2.010/],
    [{ delta: 1e-4 }, /δ = 0.0001/],
    [{ local_noise: false }, /added by the server/],
    [{ unit: "example" }, /DP-SGD/],
  ] as const) {
    assert.throws(() => demands.checkJob(job({ ...enough, ...keys })), declined(message));
  }
});

test("a task is declined if it goes beyond its job or the demands", () => {
  const check = (options: DemandOptions, terms: object, keys: object) =>
    new Demands(options).checkTask(task(keys), job(terms), NOTHING_SPENT);
  const [limited, bounded] = [{ max_participations: 2, min_separation: 3 }, { maxEpsilon: 1 }];
  check(bounded, { ...limited, rounds: 1 }, { limits: { most: 2, separation: 3 }, clipping: { norm: 1 } });
  check(bounded, limited, { kind: "measure", moments: MOMENTS });
  const cases: [DemandOptions, object, object, RegExp][] = [
    [{}, { kind: "evaluate" }, {}, /would only evaluate/],
    [{}, { rounds: 2 }, { round: 3 }, /more than the 2 rounds/],
    [{}, limited, {}, /other participation limits/],
    [{}, limited, { limits: { most: 2 } }, /other participation limits/],
    [{}, {}, { clipping: { norm: 1, noise: 15 }, shares: { grid: 1, survivors: 2 } }, /grid/],
    [{}, {}, { clipping: { norm: 1, noise: 1 }, shares: { grid: 1e-320, survivors: 2 } }, /grid/],
    [bounded, {}, {}, /an update without the differential privacy/],
    [bounded, {}, { kind: "evaluate", clipping: { norm: 1 } }, /scores without/],
    [bounded, {}, { kind: "measure", moments: { ...MOMENTS, by_example: true } }, /features without/],
    [LOCAL, {}, { clipping: { norm: 1 } }, /bring ε beyond/],
    [LOCAL, {}, { clipping: { norm: 1, noise: 50, adaptive: true } }, /bring ε beyond/],
  ];
  for (const [options, terms, keys, message] of cases) {
    assert.throws(() => check(options, terms, keys), declined(message));
  }
});

test("a round's noise is counted once, at its least, and never for an earlier round", () => {
  const noisy = (round: number, noise: number) => task({ round, clipping: { norm: 1, noise } });
  const demands = new Demands(LOCAL);
  const spent = demands.checkTask(noisy(2, 8), job(), NOTHING_SPENT);
  assert.equal(demands.checkTask(noisy(2, 16), job(), spent), spent);
  assert.equal(demands.checkTask(noisy(2, 4), job(), spent).precision, 1 / 16);
  assert.equal(demands.checkTask(noisy(3, 4), job(), spent).precision, 1 / 16 + 1 / 64);
  assert.throws(() => demands.checkTask(noisy(1, 8), job(), spent), declined(/gone back/));
});

test("nothing goes in the clear that must be masked", () => {
  const sender = (options: DemandOptions, keys: object) =>
    new Demands(options).sender({} as Link, task(keys), stages(task(keys)).packing);
  assert.ok(sender({ secureOnly: true }, { masking: MASKING }).mustRepeat);
  for (const [options, keys] of [
    [{ secureOnly: true }, {}],
    [{ minCohort: 3 }, { kind: "evaluate" }],
    [{}, { kind: "measure" }],
    [{}, { shares: { grid: 1, survivors: 2 } }],
  ] as const) {
    assert.throws(() => sender(options, keys), declined(/without secure aggregation/));
  }
  new Demands().allowStatistics();
  for (const options of [{ secureOnly: true }, { maxEpsilon: 1 }]) {
    assert.throws(() => new Demands(options).allowStatistics(), declined(/sums of the features/));
  }
});
