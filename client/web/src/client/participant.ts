/** A client's local work: training and evaluation. */

import type { Bundle, ParameterSplit } from "../core/bundle.ts";
import { DivergedError } from "../core/errors.ts";
import { derive, permutation } from "../core/randomness.ts";
import { stepCount, type Task } from "../core/task.ts";
import { countOf, type Dataset, type Tensor } from "../core/tensors.ts";
import type { Schema } from "../data/index.ts";
import { heldOutCount, slice, take } from "../engine/batches.ts";
import { score } from "../engine/evaluator.ts";
import { floats, Graph, numbers, typed } from "../engine/graph.ts";
import { fit, type Plan } from "../engine/loop.ts";
import { Module } from "../engine/module.ts";
import type { LinkedProgram, LinkedProgram_Variable as Variable } from "../gen/federation_pb.ts";
import { type Formula, Tally } from "../metrics/index.ts";
import { evaluationUpdate, type Trained, type Update } from "../sending/index.ts";
import type { State } from "../store/kept.ts";
import type { Control } from "./control.ts";
import type { Given } from "./downloads.ts";

const OWN_WEIGHTS = "own"; // the key in a client's state of the weights that it evaluates and keeps
const OWN_STATISTICS = "own/statistics"; // and of BatchNorm's statistics under those weights

/** One task, and all that it starts from. */
export interface Work {
  readonly task: Task;
  readonly split: ParameterSplit;
  readonly given: Given;
  readonly state: State;
  readonly data: Dataset;
  readonly schema: Schema;
}

interface Loaded {
  readonly program: LinkedProgram;
  readonly module: Module;
  /** It follows BatchNorm's, under an algorithm's own weights. */
  readonly statistics?: Module;
}

/** The model that a client evaluates and keeps: with its algorithm's own weights, once it has them. */
export function withOwnWeights(weights: Float32Array, state: State): Float32Array {
  const own = state[OWN_WEIGHTS];
  if (!own) return weights;
  const whole = weights.slice();
  whole.set(own);
  whole.set(state[OWN_STATISTICS] ?? [], own.length);
  return whole;
}

export function variablesOf({ variables }: LinkedProgram, role: string): Variable[] {
  return variables.filter((variable) => variable.role === role);
}

/** Does one client's tasks, and keeps its graphs loaded between them. */
export class Participant {
  readonly #id: string;
  readonly #bundle: Bundle;
  readonly #control: Control;
  #loaded: Loaded | undefined;
  #evaluator: Graph | undefined;

  constructor(id: string, bundle: Bundle, control: Control) {
    this.#id = id;
    this.#bundle = bundle;
    this.#control = control;
  }

  /** Returns the vectors to send and the state to keep, and the number of steps. */
  async train(work: Work, program: LinkedProgram): Promise<Trained & { readonly steps: number }> {
    const { task, given, state } = work;
    const { round, local } = task;
    const data = this.#part(work, "training");
    const plan: Plan = {
      round,
      seed: derive(task.seed, "train", round, this.#id),
      lr: local.lr,
      steps: stepCount(local, countOf(data)),
      batchSize: local.batch_size,
      passSize: local.micro_batch_size ?? local.batch_size,
    };
    const tell = (done: number, loss?: number): Promise<void> =>
      this.#control.breathe({ stage: "training", round, done, total: plan.steps, loss });
    await tell(0);
    const { module, statistics } = await this.#load(program);
    const sources: Record<string, State> = { server: given.variables, kept: state };
    const first = ({ role, key }: Variable) => (role === "received" ? given.weights : sources[role]?.[key]);
    module.start(
      given.weights,
      program.variables.map((variable) => [variable, first(variable)]),
    );
    const loss = await fit(module, data, plan, tell);
    const { vectors, kept } = results(module, program, work);
    if (statistics && kept[OWN_WEIGHTS]) {
      // Other weights give other activations, so the shared statistics would not fit them.
      statistics.start(withOwnWeights(given.weights, { ...state, ...kept }));
      await fit(statistics, data, plan, () => tell(plan.steps - 1, loss));
      const { parameters } = this.#bundle.manifest;
      kept[OWN_STATISTICS] = statistics.read(parameters.filter(({ role }) => role === "statistic"));
    }
    return { vectors, kept, examples: countOf(data), loss, steps: plan.steps };
  }

  async evaluate(work: Work): Promise<Update> {
    const [{ task, given, state, schema }, bundle] = [work, this.#bundle];
    const data = task.scope === "holdout" ? this.#part(work, "held out") : work.data;
    const [what, formulas] = [bundle.index.prediction, [] as Graph[]];
    try {
      for (const formula of task.wanted?.formulas ?? []) formulas.push(await Graph.load(formula));
      const tally = what && task.wanted && new Tally(what, task.wanted, formulas.map(asFormula));
      this.#evaluator ??= await Graph.load(bundle.evalGraph, bundle.constants, bundle.index.optimize);
      const model = { graph: this.#evaluator, bundle, weights: withOwnWeights(given.weights, state) };
      let done = 0;
      const total = await score(model, data, async (batch, scores) => {
        const targets = what && batch[what.target];
        if (scores && targets) await tally?.add(scores, targets, schema);
        done += countOf(batch);
        await this.#control.breathe({ stage: "evaluating", round: task.round, done, total: countOf(data) });
      });
      if (!Number.isFinite(total.loss))
        throw new DivergedError("the loss on the held-out data is NaN or infinite");
      return evaluationUpdate(countOf(data), total, tally?.vector);
    } finally {
      for (const graph of formulas) await graph.release();
    }
  }

  async release(): Promise<void> {
    await this.#unload();
    await this.#evaluator?.release();
  }

  /** A part of the client's data, the same in every round. Windows overlap, so the last ones are held out. */
  #part({ data, task, schema }: Work, which: "training" | "held out"): Dataset {
    const [examples, isTraining] = [countOf(data), which === "training"];
    const count = heldOutCount(examples, task.holdout);
    if (count === 0 || schema.window) {
      return isTraining ? slice(data, 0, examples - count) : slice(data, examples - count, examples);
    }
    const order = permutation(examples, task.seed, "holdout", this.#id);
    return take(data, isTraining ? order.subarray(count) : order.subarray(0, count));
  }

  async #load(program: LinkedProgram): Promise<Loaded> {
    if (this.#loaded?.program === program) return this.#loaded;
    await this.#unload();
    const { stages, statistics, optimize } = program;
    this.#loaded = {
      program,
      module: await Module.load(this.#bundle, stages, optimize),
      statistics: statistics && (await Module.load(this.#bundle, [statistics], optimize)),
    };
    return this.#loaded;
  }

  async #unload(): Promise<void> {
    await this.#loaded?.module.release();
    await this.#loaded?.statistics?.release();
    this.#loaded = undefined;
  }
}

function results(
  module: Module,
  program: LinkedProgram,
  { split, given }: Work,
): Record<"vectors" | "kept", State> {
  const read = (role: string): State =>
    Object.fromEntries(variablesOf(program, role).map(({ key, tensors }) => [key, module.read(tensors)]));
  const [delta, [before], [assigned]] = [
    module.read(split.shared.parameters),
    split.apart(given.weights),
    Object.values(read("delta")),
  ];
  if (assigned) delta.set(assigned);
  // BatchNorm's statistics are sent as values, not changes.
  else
    for (let at = 0; at < split.shared.trainableSize; at++) delta[at] = (delta[at] ?? 0) - (before[at] ?? 0);
  const [vectors, kept] = [{ delta, ...read("sent") }, read("kept")];
  if (split.personal.parameters.length) kept.personal = module.read(split.personal.parameters);
  if (![...Object.values(vectors), ...Object.values(kept)].every(isAllFinite)) {
    throw new DivergedError("training diverged: a weight became NaN or infinite");
  }
  return { vectors, kept };
}

function isAllFinite(vector: Float32Array): boolean {
  let total = 0; // one sum is quicker to check than every value
  for (let at = 0; at < vector.length; at++) total += vector[at] ?? 0;
  return Number.isFinite(total);
}

/** A user's metric, from the graph that was traced from it. */
function asFormula(graph: Graph): Formula {
  const typeOf = ({ values }: Tensor): string =>
    values instanceof BigInt64Array ? "int64" : values instanceof Uint8Array ? "bool" : "float32";
  return async (output, target) => {
    const given = { output: floats(output.values, output.shape), target: typed(target, typeOf(target)) };
    return numbers(await graph.run([given]), graph.outputs[0] ?? "")[0] ?? Number.NaN;
  };
}
