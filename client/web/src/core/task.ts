/** `Task`: a client's instructions for one round. docs/protocol.md explains each key. */

import { base64Decode } from "@bufbuild/protobuf/wire";
import * as v from "valibot";
import { Declined } from "./errors.ts";
import { derive } from "./randomness.ts";

const Whole = v.pipe(v.number(), v.safeInteger(), v.minValue(0));
const Count = v.pipe(Whole, v.minValue(1));
const Real = v.pipe(v.number(), v.minValue(-3e38), v.maxValue(3e38));
const Amount = v.pipe(Real, v.minValue(0));
const Positive = v.pipe(Real, v.gtValue(0));
const Fraction = v.pipe(Amount, v.ltValue(1));
const Names = v.optional(v.array(v.string()), []);
const Off = v.optional(v.boolean(), false);

// Two numbers are a range, from which each client draws in each round.
const Span = v.union([
  Count,
  v.pipe(
    v.strictTuple([Count, Count]),
    v.check(([least, most]) => least <= most, "a range is its least number and its greatest"),
  ),
]);
const length = { epochs: v.optional(Span), steps: v.optional(Span) };

// The server builds these into the linked program, so a device needs only to know that they are there.
const Linked = v.optional(v.unknown());

const Local = v.strictObject({
  ...length,
  batch_size: v.optional(Count, 32),
  micro_batch_size: v.optional(Count),
  lr: v.optional(Amount, 0.01),
  clients: v.optional(v.record(v.string(), v.strictObject(length))),
  optimizer: v.optional(v.picklist(["sgd", "adam", "adamw"]), "sgd"),
  momentum: Linked,
  nesterov: Linked,
  weight_decay: Linked,
  betas: Linked,
  eps: Linked,
  schedule: Linked,
  clip_norm: Linked,
  groups: Linked,
});

const Rule = v.variant("type", [
  v.strictObject({ type: v.literal("proximal"), mu: Amount }),
  v.strictObject({ type: v.literal("control-variates") }),
  v.strictObject({ type: v.literal("normalized-steps") }),
]);

const Compression = v.strictObject({
  kind: v.optional(v.picklist(["none", "fp16", "int8", "top-k"]), "none"),
  fraction: v.optional(v.pipe(Positive, v.maxValue(1)), 0.01),
  error_feedback: Off,
});

const Clipping = v.strictObject({
  norm: v.pipe(v.number(), v.minValue(1e-8), v.maxValue(1e12)), // beyond which float32 could not square it
  adaptive: Off,
  noise: v.optional(Amount, 0),
  count_noise: v.optional(Amount, 0),
});

const Wanted = v.strictObject({
  statistics: Names,
  bins: v.optional(Whole, 0),
  formulas: v.optional(v.array(v.pipe(v.string(), v.base64(), v.transform(base64Decode))), []),
  wholes: v.optional(Whole, 0),
  reals: v.optional(Whole, 0),
  optional: Off,
});

const Masking = v.strictObject({ range: Positive, max_dropout: Fraction, max_colluding: Fraction });
const Limits = v.strictObject({ most: v.optional(Count), separation: v.optional(Count, 1) });
const Shares = v.strictObject({ grid: Positive, survivors: Count });
const NoisyMoments = v.strictObject({
  lows: v.array(Real),
  highs: v.array(Real),
  by_example: v.boolean(),
  noise_multiplier: Amount,
});

const Task = v.strictObject({
  kind: v.picklist(["train", "evaluate", "measure"]),
  round: Whole,
  seed: v.pipe(v.string(), v.digits(), v.toBigint()),
  local: Local,
  holdout: v.optional(Fraction, 0),
  attempt: v.optional(Whole, 0),
  rule: v.optional(Rule),
  weighted: v.optional(v.boolean(), true),
  personal: Names,
  compression: v.optional(Compression, {}),
  clipping: v.optional(Clipping),
  masking: v.optional(Masking),
  algorithm: v.optional(v.strictObject({ fingerprint: v.string(), keeps_state: v.boolean() })),
  scope: v.optional(v.picklist(["holdout", "test", "all"]), "holdout"),
  wanted: v.optional(Wanted),
  limits: v.optional(Limits),
  shares: v.optional(Shares),
  moments: v.optional(NoisyMoments),
});

/** A task's keys, as the wire names them and with their defaults. Its `seed` is a bigint. */
export type Task = Readonly<v.InferOutput<typeof Task>>;
export type Local = Readonly<v.InferOutput<typeof Local>>;
export type Compression = Readonly<v.InferOutput<typeof Compression>>;
export type Clipping = Readonly<v.InferOutput<typeof Clipping>>;
export type Wanted = Readonly<v.InferOutput<typeof Wanted>>;
export type Masking = Readonly<v.InferOutput<typeof Masking>>;
export type Limits = Readonly<v.InferOutput<typeof Limits>>;
export type Shares = Readonly<v.InferOutput<typeof Shares>>;

/** For how many rounds a client has sent an update, and the last of them. */
export interface Participation {
  readonly count: number;
  readonly lastRound: number;
}

/** The task in a lease's `task_json`. Throws Declined, naming the key, for one that this client cannot do. */
export function decodeTask(json: string): Task {
  const exact = json.replace(/("seed"\s*:\s*)(\d+)/, '$1"$2"'); // a number would lose the bits beyond 2⁵³
  const parsed = v.parseJson({ reviver: (_, value: unknown) => value ?? undefined }); // a null is unset
  const result = v.safeParse(v.pipe(v.string(), parsed, Task), exact);
  if (result.success) return result.output;
  throw new Declined(`the server sent a task that this client cannot do (${fault(result.issues[0])})`);
}

function fault(issue: v.BaseIssue<unknown>): string {
  const key = v.getDotPath(issue);
  if (key === "dp_sgd") return "dp_sgd: DP-SGD needs a Python device";
  if (issue.type === "strict_object" && issue.expected === "never") return `${key} is unknown`;
  return key ? `${key}: ${issue.message}` : issue.message;
}

/** The round whose weights the task starts from. */
export function version(task: Task): number {
  return task.kind === "train" ? task.round - 1 : task.round;
}

/** Whether a client carries state from this task to its next one. */
export function keepsState({ algorithm, rule, personal, compression }: Task): boolean {
  const byAlgorithm = algorithm ? algorithm.keeps_state : rule?.type === "control-variates";
  return personal.length > 0 || compression.error_feedback || byAlgorithm;
}

/** Whether the client adds noise of its own, which it must not draw twice. */
export function drawsNoise({ clipping, moments }: Task): boolean {
  return Boolean(clipping?.noise || moments?.noise_multiplier);
}

/** Whether nothing of the data may leave the client but the protected update. */
export function isPrivate(task: Task): boolean {
  return task.clipping !== undefined;
}

/** The task with this client's own number of epochs or steps. */
export function forClient(task: Task, client: string): Task {
  const { clients, epochs, steps, ...rest } = task.local;
  const listed = clients?.[client];
  const own = listed?.epochs || listed?.steps ? listed : { epochs, steps };
  let span = own.epochs ?? own.steps;
  if (Array.isArray(span)) {
    const chance = Number(derive(task.seed, "length", task.round, client) >> 11n) / 2 ** 53;
    span = span[0] + Math.floor(chance * (span[1] - span[0] + 1));
  }
  return { ...task, local: { ...rest, epochs: own.epochs && span, steps: own.steps && span } };
}

/** The optimizer steps in a round, for a client with this many examples. Call `forClient` first. */
export function stepCount({ epochs = 1, steps, batch_size }: Local, examples: number): number {
  if (Array.isArray(epochs) || Array.isArray(steps)) throw new TypeError("call forClient first");
  return steps ?? epochs * Math.ceil(examples / batch_size);
}

/** The examples that those steps process, counting repeats. */
export function examplesSeen(local: Local, examples: number): number {
  const [steps, batches] = [stepCount(local, examples), Math.ceil(examples / local.batch_size)];
  return Math.floor(steps / batches) * examples + (steps % batches) * local.batch_size;
}

/** Whether a client with this past may train in a round. Repeating its last one adds nothing. */
export function allows({ most = Infinity, separation }: Limits, past: Participation, round: number): boolean {
  if (past.count === 0 || round === past.lastRound) return true;
  return past.count < most && round - past.lastRound >= separation;
}
