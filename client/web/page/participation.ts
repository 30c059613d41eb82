/** The button that joins and leaves a run, and what is shown in between. */

import type { Client, ClientOptions } from "../src/index.ts";
import { awake } from "./awake.ts";
import { connect } from "./connect.ts";
import { byId, mount, say } from "./dom.ts";
import { explained, tell } from "./messages.ts";
import { Progress } from "./progress.ts";

export interface Part {
  /** The options to join with. */
  options(): ClientOptions;
  /** What to say once the run is complete. */
  readonly farewell: string;
  /** Told when this tab begins and ceases to take part. */
  onChange?(isRunning: boolean): void;
}

export class Participation {
  /** The client outlives the run, to predict with its model. */
  client: Client | undefined;
  readonly #part: Part;
  #progress: Progress;
  #isRunning = false;

  constructor(part: Part) {
    this.#part = part;
    mount("participation", "training");
    this.#progress = new Progress();
    byId("join").addEventListener("click", () => void (this.#isRunning ? this.leave() : this.#join()));
  }

  /** Forgets the client, so that the next Join asks for the options again. */
  reset(): void {
    void this.client?.close();
    this.client = undefined;
    this.#progress = new Progress();
    byId("controls").hidden = false;
    tell("run-alert");
  }

  async leave(): Promise<void> {
    say("state", "Leaving…");
    await this.client?.stop();
  }

  async #join(): Promise<void> {
    this.#setRunning(true);
    tell("run-alert");
    say("state", "Joining…");
    this.#progress.start();
    try {
      this.client ??= connect({ ...this.#part.options(), onProgress: (now) => this.#progress.show(now) });
      if (await awake(this.client.run())) this.#complete();
      else this.#end("Left", "You have left. Nothing more is sent unless you join again.");
    } catch (error) {
      this.#end("Stopped", "This tab is not taking part.");
      tell("run-alert", await explained(error, { title: "This device cannot take part" }));
    } finally {
      this.#setRunning(false);
    }
  }

  #complete(): void {
    this.#progress.end("Finished", true);
    tell("run-alert", { title: "The run is complete", advice: this.#part.farewell, tone: "good" });
    if (document.activeElement === byId("join")) byId("run-alert").focus({ preventScroll: true });
    byId("controls").hidden = true;
  }

  #end(stage: string, state: string): void {
    this.#progress.end(stage);
    say("state", state);
  }

  /** One button does both jobs, so that it keeps the keyboard's focus. */
  #setRunning(isRunning: boolean): void {
    this.#isRunning = isRunning;
    say("join", isRunning ? "Leave" : "Join");
    byId("join").classList.toggle("primary", !isRunning);
    this.#part.onChange?.(isRunning);
  }
}
