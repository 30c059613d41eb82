/**
 * Stores the last private update that a device sent, so that it never sends a different one for that task.
 *
 * Fresh local noise would average out. A hidden sum, repeated with one update changed, would show the change.
 */

import { Declined } from "../core/errors.ts";
import { drawsNoise, type Task } from "../core/task.ts";
import type { Lease } from "../gen/federation_pb.ts";
import type { Update } from "../sending/index.ts";
import { nameFor, type Store } from "../store/store.ts";

interface Sent {
  readonly asked: string;
  readonly update: Update;
  /** The last round for which noise was drawn. */
  readonly drawn: number;
}

/** One client's in one run. */
export class SentUpdate {
  readonly #store: Store;
  readonly #key: string;
  readonly #receipt: string; // which outlasts the run's state, and shows when an update has been lost

  constructor(store: Store, home: string) {
    this.#store = store;
    this.#key = `${home}sent`;
    this.#receipt = `receipts/${nameFor(home)}`;
  }

  /** The stored update for this task, or else a new one, once that is stored too. */
  async once(lease: Lease, task: Task, make: () => Promise<Update>): Promise<Update> {
    const { round, rule, weighted, clipping, compression, algorithm, shares, moments } = task;
    const form = [rule, weighted, clipping, compression, algorithm, shares, moments];
    const asked = nameFor(lease.weights?.digest, round, form);
    const receipted = (await this.#store.get<number>(this.#receipt)) ?? -1;
    let sent = await this.#store.get<Sent>(this.#key);
    if (sent?.asked !== asked) {
      const drawn = Math.max(receipted, sent?.drawn ?? -1);
      if (drawsNoise(task) && drawn >= round) {
        throw new Declined(
          `this device has already drawn its noise for round ${drawn}, and another draw would spend more than ` +
            "the run's ε. Either its stored update is lost, or the server has other settings or an older copy " +
            `of its run. Undo that, or have its operator run fedort steer --write-off ${drawn}`,
        );
      }
      sent = { asked, update: await make(), drawn: drawsNoise(task) ? round : drawn };
      await this.#store.set(this.#key, sent);
    }
    if (sent.drawn > receipted) await this.#store.set(this.#receipt, sent.drawn);
    return sent.update;
  }

  forget(): Promise<void> {
    return this.#store.delete(this.#key);
  }
}
