/** Takes an update through the four phases of secure aggregation. */

import type { Masking, Task } from "../core/task.ts";
import { Phase, type Prompt } from "../gen/federation_pb.ts";
import { Outdated } from "../wire/retrying.ts";
import type { Packing } from "./codecs/packing.ts";
import { exactSums } from "./secure-aggregation/exact-sums.ts";
import { fixedPoint } from "./secure-aggregation/fixed-point.ts";
import { abort, Masker } from "./secure-aggregation/masker.ts";
import type { Encoding } from "./secure-aggregation/words.ts";
import { accepted, deliver, type Exchange, type Link, type Sender } from "./sender.ts";
import { type Update, weightOf } from "./update.ts";

/** Sends an update masked, so that the server learns only the cohort's sum. */
export class SecureSender implements Sender {
  readonly mustRepeat = true; // a repeated sum in which one update had changed would show the change
  readonly #link: Link;
  readonly #task: Task;
  readonly #masking: Masking;
  readonly #names: string[];
  readonly #encoding: Encoding;
  readonly #minCohort: number;

  constructor(link: Link, task: Task, masking: Masking, packing: Packing, minCohort: number) {
    this.#link = link;
    this.#task = task;
    this.#masking = masking;
    this.#names = packing.names;
    this.#encoding = task.kind === "train" ? fixedPoint(task, masking.range, packing) : exactSums(task);
    this.#minCohort = Math.max(minCohort, task.shares?.survivors ?? 0);
  }

  check(update: Update): void {
    if (this.#task.kind === "evaluate" && !update.scalars.examples) {
      abort("it has no examples to score, and zeros would hide no other site");
    }
    this.#encoding.check(update);
  }

  /** Go through the phases with fresh keys, even if the update has been sent before. */
  async send(update: Update): Promise<void> {
    this.check(update);
    const masker = new Masker(this.#masking, this.#minCohort);
    const examples = BigInt(this.#task.kind === "train" ? (update.scalars.examples ?? 0) : 0);
    const minCohort = BigInt(this.#minCohort);
    const opening = await this.#exchange({ phase: Phase.KEYS, keys: masker.keys, examples, minCohort });
    if (!(weightOf(this.#task, update) <= opening.totalWeight && opening.totalWeight < 2 ** 53)) {
      abort("the server's total weight leaves no room for this update");
    }
    const sharers = await this.#exchange({ phase: Phase.SHARES, items: masker.share(opening) });
    const words = this.#encoding.encode(update, opening);
    await masker.mask(sharers, words);
    await deliver(this.#link, words.bytes(), { vectors: this.#names });
    try {
      const items = masker.reveal(await this.#exchange({ phase: Phase.VECTOR }));
      accepted(await this.#link.exchange({ phase: Phase.UNMASKING, items }));
    } catch (error) {
      if (!(error instanceof Outdated)) throw error; // the server goes on as soon as it has enough shares
    }
  }

  /** Send a phase's answer, and poll until the next phase opens. */
  async #exchange(request: Exchange): Promise<Prompt> {
    let { prompt } = accepted(await this.#link.exchange(request));
    while (!prompt) ({ prompt } = accepted(await this.#link.exchange({ ...request, items: {} })));
    return prompt;
  }
}
