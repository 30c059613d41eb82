/** What a client does to its vectors between training and sending: clip, add noise, and compress. */

import type { ParameterSplit } from "../core/bundle.ts";
import { derive } from "../core/randomness.ts";
import { type Clipping, examplesSeen, type Task } from "../core/task.ts";
import { sizeOf } from "../core/tensors.ts";
import type { LinkedProgram_Variable as Variable } from "../gen/federation_pb.ts";
import { type Channel, Packing } from "./codecs/packing.ts";
import { scale, shrinkage } from "./privacy/clipping.ts";
import { withNoise } from "./privacy/noise.ts";
import type { Update } from "./update.ts";

type Vectors = Readonly<Record<string, Float32Array>>;

/** The outcome of local training. */
export interface Trained {
  /** `delta`, laid out like the shared weights, and by its key each variable whose role is `sent`. */
  readonly vectors: Vectors;
  /** The variables whose role is `kept`, by key, and whatever else the client keeps. */
  readonly kept: Vectors;
  readonly examples: number;
  /** The mean over all the batches' examples. */
  readonly loss: number;
}

/** Applies a task's error feedback, clipping, local noise and compression, in that order. */
export class Stages {
  readonly packing: Packing;
  readonly #task: Task;
  readonly #variables: readonly Variable[];
  readonly #changes: number;

  /** `task` is one client's, from `forClient`, and `variables` are its linked program's. */
  constructor(task: Task, { shared }: ParameterSplit, variables: readonly Variable[] = []) {
    this.#task = task;
    this.#variables = variables;
    this.#changes = shared.trainableSize;
    const channel = ({ key, tensors, isVector }: Variable): Channel => ({
      name: key,
      size: tensors.reduce((size, { shape }) => size + sizeOf(shape), 0),
      changes: isVector ? shared.trainableSize : undefined,
    });
    const delta = { name: "delta", size: shared.size, changes: shared.trainableSize };
    const sent = variables.filter(({ role }) => role === "sent").map(channel);
    this.packing = new Packing(task.compression, task.kind === "train" ? [delta, ...sent] : []);
  }

  /** The update, and the state to keep, given the state that training began with. It alters the vectors. */
  outgoing(
    client: string,
    trained: Trained,
    state: Vectors,
  ): { update: Update; kept: Record<string, Float32Array> } {
    const [task, { vectors, examples, loss }, kept] = [this.#task, trained, { ...trained.kept }];
    const ordered = this.packing.ordered(vectors);
    const delta = (vectors.delta ?? new Float32Array(0)).subarray(0, this.#changes);
    if (task.compression.error_feedback) delta.set(plus(delta, state.residual));
    const scalars = task.clipping
      ? this.#privatize(ordered, task.clipping)
      : { examples, loss: loss * examplesSeen(task.local, examples) };
    const packed = this.#compress(client, vectors);
    const accumulated = this.#accumulations();
    if (task.compression.error_feedback || accumulated.length > 0) {
      const decoded = this.packing.unpack(packed); // as the server will have it
      if (task.compression.error_feedback) kept.residual = plus(delta, decoded.delta, -1);
      for (const [sent, total] of accumulated) kept[total] = plus(decoded[sent] ?? delta, kept[total]);
    }
    return { update: { scalars, packed, statistics: [] }, kept };
  }

  /** What a private client sends if its training diverged, since a failure would tell of its data. */
  noChange(state: Vectors): Trained {
    const zeros = this.packing.channels.map(({ name, size }) => [name, new Float32Array(size)] as const);
    return { vectors: Object.fromEntries(zeros), kept: state, examples: 0, loss: 0 };
  }

  /** Clip all that is sent as one vector, so that one ε covers it, and add any local noise. */
  #privatize(vectors: readonly Float32Array[], clipping: Clipping): Record<string, number> {
    const [factor, grid] = [shrinkage(vectors, clipping.norm), this.#task.shares?.grid];
    for (const vector of vectors) {
      scale(vector, factor);
      if (grid || clipping.noise) vector.set(vector.map((value) => withNoise(value, clipping.noise, grid)));
    }
    return clipping.adaptive
      ? { unclipped: withNoise(factor === 1 ? 0.5 : -0.5, clipping.count_noise, grid) }
      : {};
  }

  #compress(client: string, vectors: Vectors): Uint8Array {
    const [{ seed, round, clipping }, packing] = [this.#task, this.packing];
    const seedFor = (name: string): bigint => derive(seed, "rounding", round, client, name);
    const packed = packing.pack(vectors, seedFor);
    if (!clipping || clipping.noise) return packed;
    // Rounding may have taken the vectors past the norm again.
    const factor = shrinkage(Object.values(packing.unpack(packed)), clipping.norm);
    return factor < 1 ? packing.scaled(packed, factor) : packed;
  }

  /** The key of each sent value that is added to a kept one, with that one's. */
  #accumulations(): [sent: string, kept: string][] {
    return this.#variables
      .filter(({ role, accumulates }) => role === "sent" && accumulates)
      .flatMap((sent) =>
        this.#variables
          .filter(({ role, name }) => role === "kept" && name === sent.name)
          .map((kept): [string, string] => [sent.key, kept.key]),
      );
  }
}

/** The vector plus a multiple of another, which reads as zero if it has not been set. */
function plus(vector: Float32Array, other: Float32Array | undefined, multiple = 1): Float32Array {
  return other ? vector.map((value, at) => value + multiple * (other[at] ?? 0)) : vector;
}
