/** The page for a site with nothing to install: be let in, choose a file, read the terms, and join. */

import type { Checked, ClientOptions, Job } from "../../src/index.ts";
import { byId, counted, mount, say, showIdentity } from "../dom.ts";
import { explained, tell } from "../messages.ts";
import { Participation } from "../participation.ts";
import { check } from "./check.ts";
import { chosenFormat } from "./format.ts";
import { summaryView } from "./summary.ts";
import { showTerms } from "./terms.ts";
import { welcome } from "./welcome.ts";

export function showSite(needsInvitation: boolean): void {
  mount("site", "main");
  void welcome(needsInvitation).then((checked) => new Site(checked, needsInvitation));
}

/** The steps after the server has let the device in. */
class Site {
  readonly #file = byId("file", HTMLInputElement);
  readonly #identity: ClientOptions;
  readonly #participation: Participation;
  /** The data that the person has been shown, and the terms. */
  #options: ClientOptions = {};
  #job: Job;

  constructor(checked: Checked, hasKey: boolean) {
    this.#identity = hasKey ? {} : { id: checked.id };
    this.#job = checked.job;
    this.#participation = new Participation({
      options: () => ({ ...this.#options, approve: (job) => this.#approves(job) }),
      farewell: "Thank you. Nothing more will be sent, and you can close this tab.",
      onChange: (isRunning) => {
        byId("choices", HTMLFieldSetElement).disabled = isRunning;
        byId("rename", HTMLButtonElement).disabled = isRunning;
      },
    });
    showIdentity(checked.id);
    showTerms(checked);
    byId("data").hidden = false;
    byId("choices").addEventListener("change", () => void this.#read());
    // Browsers see no change in a file that is mended and chosen again, unless it has been unchosen.
    this.#file.addEventListener("click", () => {
      if (byId("data-alert").hasChildNodes()) this.#file.value = "";
    });
    this.#file.focus();
  }

  async #read(): Promise<void> {
    const data = this.#file.files?.[0];
    const options = { ...this.#identity, data, format: chosenFormat() };
    this.#options = options;
    this.#participation.reset();
    this.#show(undefined);
    say("data-status", data ? `Reading ${data.name}… The first time also fetches the training engine.` : "");
    if (!data) return;
    byId("format").hidden = false;
    try {
      const checked = await check(options);
      if (this.#options === options) this.#show(checked); // or else a later choice has overtaken this one
    } catch (error) {
      const advice = "Correct the file and choose it again, or say below how it was saved.";
      const message = await explained(error, { title: "This file cannot be used yet", advice });
      if (this.#options !== options) return;
      say("data-status", "");
      tell("data-alert", message);
      byId("format", HTMLDetailsElement).open = true;
    }
  }

  #show(checked: Checked | undefined): void {
    const summary = checked?.summary;
    tell("data-alert");
    byId("summary").replaceChildren(...(summary ? summaryView(summary) : []));
    byId("terms").hidden = byId("training").hidden = !summary;
    if (!summary) return;
    const columns = counted(summary.preview?.used.filter(Boolean).length ?? 0, "column");
    say("data-status", `Read ${counted(summary.examples, "example")} from ${columns} of ${summary.source}.`);
    this.#job = checked.job;
    showTerms(checked);
  }

  /** Joining agrees to the terms on the screen, and to no others. */
  #approves(job: Job): boolean {
    if (JSON.stringify(job) === JSON.stringify(this.#job)) return true;
    void this.#participation.leave().then(async () => {
      await this.#read();
      const advice = "Read what will leave this machine, and join again if you agree.";
      tell("run-alert", { title: "The server’s run has changed", advice, tone: "note" });
    });
    return false;
  }
}
