/** Shows how a run is going: the round, what this device is doing, and its loss. */

import type { Activity } from "../src/index.ts";
import { byId, counted, say } from "./dom.ts";
import { tell } from "./messages.ts";

const STAGES = {
  downloading: "Fetching the model",
  training: "Training",
  evaluating: "Scoring the model",
  uploading: "Sending the result",
  reported: "Waiting for the others",
};
const WAITS = {
  tab: "This device is already taking part in another tab. This one takes over if that one closes.",
  server: "The server does not answer. This tab keeps trying.",
  job: "The server has no run for this device yet.",
  data: "This device has no data just now.",
};

export class Progress {
  /** This device's last loss in each round. */
  readonly #losses = new Map<number, number>();
  #rounds: number | null = null;

  constructor() {
    for (const id of ["round", "loss"]) say(id, "–");
    for (const id of ["line", "area"]) byId(id, SVGElement).removeAttribute("points");
    byId("rounds", HTMLProgressElement).value = 0;
    say("stage", "Not joined");
    say("trend", "The loss on your data in each round.");
  }

  start(): void {
    say("stage", "Starting");
  }

  show(activity: Activity): void {
    if (activity.stage === "warning") {
      tell("run-alert", { title: "A setback", details: [activity.message], tone: "note" });
    } else if (activity.stage === "joined") {
      this.#rounds = activity.job.rounds;
      byId("rounds").hidden = !this.#rounds;
      this.#reach(0);
      this.#doing(STAGES.reported);
    } else if (activity.stage !== "waiting") {
      this.#work(activity);
    } else if (activity.on === "task") {
      this.#doing(STAGES.reported);
    } else {
      say("state", WAITS[activity.on]);
      say("stage", "Waiting");
    }
  }

  end(stage: string, isComplete = false): void {
    say("stage", stage);
    if (isComplete && this.#rounds) this.#reach(this.#rounds);
  }

  #work({ stage, round, done, total, loss }: Extract<Activity, { round: number }>): void {
    const share = stage !== "reported" && done < total ? `, ${Math.floor((100 * done) / total)}%` : "";
    this.#doing(STAGES[stage] + share);
    if (!round) return;
    say("round", counted(round) + (this.#rounds ? ` of ${counted(this.#rounds)}` : ""));
    this.#reach(stage === "reported" ? round : round - 1);
    if (loss === undefined || !Number.isFinite(loss) || stage === "evaluating") return;
    say("loss", loss.toPrecision(3));
    this.#losses.set(round, loss);
    this.#plot();
  }

  /** The live region says only that all is well, since the stages change too often to be read aloud. */
  #doing(stage: string): void {
    say("state", "This tab is taking part.");
    say("stage", stage);
  }

  #reach(round: number): void {
    const bar = byId("rounds", HTMLProgressElement);
    bar.max = this.#rounds ?? 1;
    bar.value = Math.max(bar.value, round);
  }

  #plot(): void {
    const losses = [...this.#losses.values()];
    const [first = 0, ...later] = losses;
    if (!later.length) return;
    const low = losses.reduce((least, loss) => Math.min(least, loss), 0);
    const span = losses.reduce((most, loss) => Math.max(most, loss)) - low || 1;
    const points = losses.map(
      (loss, at) => `${(100 * at) / later.length},${100 - (100 * (loss - low)) / span}`,
    );
    byId("line", SVGElement).setAttribute("points", points.join(" "));
    byId("area", SVGElement).setAttribute("points", `0,100 ${points.join(" ")} 100,100`);
    say("trend", `The loss on your data, from ${first.toPrecision(3)} at first. Lower is better.`);
  }
}
