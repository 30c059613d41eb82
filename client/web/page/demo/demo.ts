/** The page of `fedort demo --web`: this tab is one of the clients, and its visitor tries the model as it learns. */

import { byId, mount, say, showIdentity } from "../dom.ts";
import { Participation } from "../participation.ts";
import { digitOf, PIXELS, paint, SIDE } from "./digits.ts";
import { Guess, type Reading } from "./guess.ts";
import { Pad } from "./pad.ts";
import { Samples } from "./samples.ts";

/** demo.json: the tab's name, and its digits with their labels. */
interface Share {
  readonly id: string;
  readonly shape: readonly number[];
  readonly x: readonly number[];
  readonly y: readonly number[];
}

export function showDemo(share: Share): void {
  mount("demo", "main");
  showIdentity(share.id);
  new Demo(share);
}

class Demo {
  readonly #guess = new Guess();
  readonly #pixels: Float32Array;
  readonly #samples: Samples;
  readonly #participation: Participation;
  /** The digit in question, and the round of the newest model. */
  #digit: Float32Array | undefined;
  #round: number | undefined;
  #isAsking = false;

  constructor({ id, shape, x, y }: Share) {
    this.#pixels = Float32Array.from(x);
    const data = { x: { values: this.#pixels, shape }, y: { values: Uint8Array.from(y), shape: [y.length] } };
    this.#participation = new Participation({
      options: () => ({ id, data, onModel: ({ round }) => void this.#onModel(round) }),
      farewell: "The model stays in this tab, so you can go on drawing.",
    });
    say("state", "The other three are waiting for you.");

    const pad = new Pad((strokes) => {
      this.#samples.mark();
      this.#select(digitOf(strokes));
    });
    this.#samples = new Samples(this.#pixels, y, (digit) => {
      pad.clear();
      this.#select(digit);
    });
    byId("clear").addEventListener("click", () => {
      pad.clear();
      this.#samples.mark();
      this.#select(undefined);
    });
    this.#samples.pick(3);
  }

  #select(digit: Float32Array | undefined): void {
    this.#digit = digit;
    paint(byId("seen", HTMLCanvasElement), digit ?? new Float32Array(PIXELS));
    void this.#ask();
  }

  async #onModel(round: number): Promise<void> {
    this.#round = round;
    void this.#ask();
    this.#samples.grade((await this.#read(this.#pixels)).map(({ label }) => label));
  }

  /** Asks about the latest digit. One question is out at a time, since a pen moves faster than answers come. */
  async #ask(): Promise<void> {
    if (this.#isAsking) return;
    const [digit, round] = [this.#digit, this.#round];
    if (round === undefined) return this.#guess.clear("The model will guess once you have joined.");
    if (!digit) return this.#guess.clear("Draw a digit, or pick one of yours.");
    this.#setAsking(true);
    const [reading] = await this.#read(digit).finally(() => this.#setAsking(false));
    if (reading) this.#guess.show(reading, round);
    if (digit !== this.#digit || round !== this.#round) await this.#ask();
  }

  /** A screen reader holds back the answers that come while more are due. */
  #setAsking(isAsking: boolean): void {
    this.#isAsking = isAsking;
    byId("guess-status").setAttribute("aria-busy", String(isAsking));
  }

  async #read(values: Float32Array): Promise<Reading[]> {
    const x = { values, shape: [values.length / PIXELS, SIDE, SIDE] };
    const predicted = await this.#participation.client?.predict({ x });
    return predicted?.answers?.filter((answer) => answer.kind === "class") ?? [];
  }
}
