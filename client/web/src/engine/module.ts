/** A model that is loaded for training, with the program that trains it. */

import type { Bundle } from "../core/bundle.ts";
import { InputError } from "../core/errors.ts";
import { derive } from "../core/randomness.ts";
import { countOf, type Dataset, sizeOf } from "../core/tensors.ts";
import type { LinkedProgram_Graph, LinkedProgram_Variable as Variable } from "../gen/federation_pb.ts";
import { pieces } from "./batches.ts";
import { batchValues, floats, floatTensor, Graph, numbers, parameterValues, type Values } from "./graph.ts";

const LOSS = "fedort/loss";
const SCALAR = "fedort/scalar/";

type Stage = Omit<LinkedProgram_Graph, "model"> & { readonly graph: Graph };

/** All of a client's data, each batch with its random key. */
export type Batches = () => AsyncIterable<[Dataset, bigint]>;

export function sizeOfVariable({ tensors }: Variable): number {
  return tensors.reduce((size, { shape }) => size + sizeOf(shape), 0);
}

/** Holds the weights and the variables as tensors, which a stage's outputs replace. None is ever written to. */
export class Module {
  readonly bundle: Bundle;
  readonly #stages: readonly Stage[];
  #tensors: Values = {};

  private constructor(bundle: Bundle, stages: readonly Stage[]) {
    this.bundle = bundle;
    this.#stages = stages;
  }

  static async load(
    bundle: Bundle,
    graphs: readonly LinkedProgram_Graph[],
    optimize: boolean,
  ): Promise<Module> {
    const stages: Stage[] = [];
    const module = new Module(bundle, stages);
    try {
      for (const { model, ...stage } of graphs) {
        stages.push({ ...stage, graph: await Graph.load(model, bundle.constants, optimize) });
      }
    } catch (error) {
      await module.release();
      throw error;
    }
    return module;
  }

  /** Begin with these weights, and these variables' flat values. A variable without any is all zeros. */
  start(weights: Float32Array, variables: Iterable<[Variable, Float32Array | undefined]> = []): void {
    this.#tensors = parameterValues(this.bundle.manifest, weights);
    for (const [variable, flat = new Float32Array(sizeOfVariable(variable))] of variables) {
      let offset = 0;
      for (const { name, shape } of variable.tensors) {
        this.#tensors[name] = floats(flat.subarray(offset, offset + sizeOf(shape)), shape);
        offset += sizeOf(shape);
      }
    }
    for (const name of this.#stages.flatMap(({ graph }) => graph.inputs)) {
      if (name.startsWith(SCALAR)) this.setScalars({ [name.slice(SCALAR.length)]: 0 });
    }
  }

  setScalars(scalars: Readonly<Record<string, number>>): void {
    for (const [name, value] of Object.entries(scalars)) {
      this.#tensors[SCALAR + name] = floats(Float32Array.of(value), []);
    }
  }

  /** A copy of some parameters, or of a variable's tensors, flat. */
  read(tensors: readonly { name: string; shape: readonly number[] }[]): Float32Array {
    const flat = new Float32Array(tensors.reduce((size, { shape }) => size + sizeOf(shape), 0));
    let offset = 0;
    for (const { name, shape } of tensors) {
      flat.set(floatTensor(this.#tensors, name).values, offset);
      offset += sizeOf(shape);
    }
    return flat;
  }

  async run(method: "begin" | "finish", batches: Batches): Promise<void> {
    for (const stage of this.#of(method)) {
      if (!stage.overData) await this.#onBatch(stage, {}, 0n);
      else for await (const [batch, key] of batches()) await this.#onBatch(stage, batch, key);
    }
  }

  /** Train on one batch, and return its loss. `key` decides the step's dropout and noise. */
  async step(batch: Dataset, key: bigint): Promise<number> {
    if (countOf(batch) < (this.bundle.index.smallest_batch ?? 1)) {
      throw new InputError(
        "the batch size is 1, and the model's BatchNorm cannot train on one example: it would normalize a " +
          'single value for each channel. Make that 2 or more, or set model.batch_norm = "frozen"',
      );
    }
    const losses = [];
    for (const stage of this.#of("step")) losses.push(await this.#inStep(stage, batch, key));
    return losses[0] ?? Number.NaN;
  }

  async release(): Promise<void> {
    for (const { graph } of this.#stages) await graph.release();
  }

  #of(method: string): Stage[] {
    return this.#stages.filter((stage) => stage.method === method);
  }

  async #inStep(stage: Stage, batch: Dataset, key: bigint): Promise<number> {
    if (!stage.pieceSize) return this.#onBatch(stage, batch, key);
    let loss = 0;
    for (const [at, [piece, share]] of pieces(batch, stage.pieceSize, this.bundle.index).entries()) {
      this.setScalars({ share, carry: Math.min(at, 1) });
      loss += share * (await this.#onBatch(stage, piece, derive(key, "piece", at)));
    }
    return loss;
  }

  async #onBatch({ graph, results }: Stage, batch: Dataset, key: bigint): Promise<number> {
    const outputs = await graph.run([this.#tensors, batchValues(batch, this.bundle.index.signature, key)]);
    for (const [output, name] of Object.entries(results)) {
      const next = outputs[output];
      if (next) this.#tensors[name] = next;
    }
    return numbers(outputs, LOSS)[0] ?? 0;
  }
}
