/** Tasks and updates for the tests. */

import { Manifest, ParameterSplit } from "../../src/core/bundle.ts";
import { decodeTask, type Task } from "../../src/core/task.ts";
import { Stages, type Update } from "../../src/sending/index.ts";

export const MASKING = { range: 16, max_dropout: 0.4, max_colluding: 0 };

export function task(keys: object = {}): Task {
  return decodeTask(JSON.stringify({ kind: "train", round: 1, seed: 0, local: {}, ...keys }));
}

/** For a model of two weights and one statistic. */
export function stages(given: Task): Stages {
  const manifest = new Manifest([
    { name: "w", shape: [2], role: "weight" },
    { name: "mean", shape: [1], role: "statistic" },
  ]);
  return new Stages(given, new ParameterSplit(manifest));
}

export function update(given: Task, delta = [1, 2, 3], loss = 1): Update {
  const trained = { vectors: { delta: Float32Array.from(delta) }, kept: {}, examples: 10, loss };
  return stages(given).outgoing("ada", trained, {}).update;
}
