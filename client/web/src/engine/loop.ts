/** Local training: shuffled batches through a module. */

import { DivergedError } from "../core/errors.ts";
import { derive } from "../core/randomness.ts";
import { countOf, type Dataset } from "../core/tensors.ts";
import { cuts, shuffled } from "./batches.ts";
import type { Module } from "./module.ts";

/** One client's training in one round. */
export interface Plan {
  readonly round: number;
  readonly seed: bigint;
  readonly lr: number;
  readonly steps: number;
  readonly batchSize: number;
  /** The batch size of a pass over all the data. */
  readonly passSize: number;
}

/** Called after each run of a graph on data, with the steps so far and their mean loss. It may throw. */
export type OnBatch = (steps: number, loss?: number) => Promise<void>;

/** Run `begin`, the steps and `finish`. Returns the mean loss over all the batches' examples. */
export async function fit(module: Module, data: Dataset, plan: Plan, onBatch: OnBatch): Promise<number> {
  const { round, seed, lr, steps, batchSize, passSize } = plan;
  const [{ index }, examples] = [module.bundle, countOf(data)];
  let [done, seen, total] = [0, 0, 0];
  const tell = (): Promise<void> => onBatch(done, seen ? total / seen : undefined);

  async function* inOrder(): AsyncGenerator<[Dataset, bigint]> {
    for (const [batch, start] of cuts(data, passSize, index)) {
      module.setScalars({ share: countOf(batch) / examples });
      yield [batch, derive(seed, "average", start)];
      await tell();
    }
  }

  module.setScalars({ round, lr, step_size: -lr, examples, total_steps: steps });
  await module.run("begin", inOrder);
  const batches = shuffled(data, batchSize, seed, index);
  while (done < steps) {
    const batch = batches.next().value;
    module.setScalars({ steps: done, epoch: Math.floor(done / Math.ceil(examples / batchSize)) });
    done++;
    const loss = await module.step(batch, derive(seed, "step", done));
    if (!Number.isFinite(loss))
      throw new DivergedError(`training diverged: the loss became ${loss} at step ${done}`);
    seen += countOf(batch);
    total += loss * countOf(batch);
    await tell();
  }
  module.setScalars({ steps });
  await module.run("finish", inOrder);
  return total / seen;
}
