/** The link between a device and the program around it: stopping, progress and heartbeats. */

import { now, sleep } from "../core/waiting.ts";
import { Stage } from "../gen/federation_pb.ts";
import type { Connection, OnBytes } from "../wire/connection.ts";
import type { Beat, Heart, StartHeart } from "../wire/heart.ts";
import { Outdated } from "../wire/retrying.ts";
import type { Activity } from "./api.ts";

type Work = Extract<Activity, { done: number }>;
type Reason = Extract<Activity, { stage: "waiting" }>["on"];

const STAGES: Record<Work["stage"], Stage> = {
  downloading: Stage.DOWNLOADING,
  training: Stage.TRAINING,
  evaluating: Stage.EVALUATING,
  uploading: Stage.UPLOADING,
  reported: Stage.UNSPECIFIED,
};
const BREATH_SECONDS = 0.1; // between two looks at the thread's messages, in the middle of steps

/** One call of `check` or `run`. Its signal is aborted when the program asks the device to stop. */
export class Control {
  readonly signal: AbortSignal;
  readonly #onProgress: (activity: Activity) => Promise<void>;
  #told: Promise<void> = Promise.resolve();
  #last = "";
  #breathed = 0;
  #heart: Heart | undefined;
  #lease: { readonly id: string; isUnwanted: boolean } | undefined;

  constructor(signal: AbortSignal, onProgress: (activity: Activity) => Promise<void>) {
    this.signal = signal;
    this.#onProgress = onProgress;
  }

  async startHeart(start: StartHeart, connection: Connection): Promise<void> {
    this.#heart = await start((news) => {
      if (news.lease !== this.#lease?.id) return;
      this.#lease.isUnwanted ||= news.reply.abandon;
      connection.hear(news);
    });
  }

  /** Do a lease's work, with heartbeats. */
  async whileBeating(beat: Beat, work: () => Promise<void>): Promise<void> {
    this.#lease = { id: beat.lease, isUnwanted: false };
    this.#heart?.post({ beat });
    try {
      await work();
    } finally {
      this.#lease = undefined;
      this.#heart?.post("rest");
    }
  }

  /** Note progress, which the heartbeats report. */
  advance(stage: Stage): void {
    this.#heart?.post({ stage });
  }

  /** Tell the program, unless that is what it heard last. */
  tell(activity: Activity): void {
    if ("done" in activity) this.advance(STAGES[activity.stage]);
    const text = JSON.stringify(activity);
    if (text !== this.#last) this.#told = this.#onProgress(activity);
    this.#last = text;
  }

  waitOn(on: Reason): void {
    this.tell({ stage: "waiting", on });
  }

  warn(message: string): void {
    this.tell({ stage: "warning", message });
  }

  transfer(stage: "downloading" | "uploading", round: number): OnBytes {
    return (done, total) => this.tell({ stage, round, done, total });
  }

  /** Call this between steps, which never return to the event loop. It throws if the work should end. */
  async breathe(work: Work): Promise<void> {
    if (now() - this.#breathed < BREATH_SECONDS && work.done < work.total) return;
    this.tell(work);
    await this.pause(0);
    this.#breathed = now();
    if (this.#lease?.isUnwanted) throw new Outdated();
  }

  pause(seconds: number): Promise<void> {
    return sleep(seconds, this.signal);
  }

  /** End the heartbeats' thread, and wait until the program has heard everything. */
  close(): Promise<void> {
    this.#heart?.close();
    return this.#told;
  }
}
