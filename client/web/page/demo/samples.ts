/** Some of the tab's own digits, as buttons, each with the model's guess. */

import { byId, counted, make, say } from "../dom.ts";
import { PIXELS, paint, SIDE } from "./digits.ts";

const EACH = 2; // of the ten digits

export class Samples {
  readonly #labels: readonly number[];
  readonly #shown: { row: number; button: HTMLElement; caption: HTMLElement }[];

  constructor(pixels: Float32Array, labels: readonly number[], onPick: (digit: Float32Array) => void) {
    this.#labels = labels;
    const rowsOf = (digit: number): number[] => [...labels.keys()].filter((row) => labels[row] === digit);
    const rows = Array.from({ length: 10 * EACH }, (_, at) => rowsOf(at % 10)[Math.floor(at / 10)] ?? at);
    this.#shown = rows.map((row) => {
      const digit = pixels.slice(row * PIXELS, (row + 1) * PIXELS);
      const canvas = make("canvas", { class: "digit", width: `${SIDE}`, height: `${SIDE}` });
      const caption = make("span", {}, "?");
      const button = make(
        "button",
        { type: "button", "aria-label": `A handwritten ${labels[row]}` },
        canvas,
        caption,
      );
      paint(canvas, digit);
      button.addEventListener("click", () => {
        this.mark(button);
        onPick(digit);
      });
      return { row, button, caption };
    });
    byId("samples").append(...this.#shown.map(({ button }) => button));
    say("score", `This tab holds ${counted(labels.length, "digit")}. Pick one to ask the model about it.`);
  }

  pick(at: number): void {
    this.#shown[at]?.button.click();
  }

  /** Shows one button as picked, or none. */
  mark(picked?: HTMLElement): void {
    for (const { button } of this.#shown) button.setAttribute("aria-pressed", String(button === picked));
  }

  /** Shows the model's guesses, which are for all of the tab's digits. */
  grade(guesses: readonly unknown[]): void {
    const labels = this.#labels;
    for (const { row, button, caption } of this.#shown) {
      const isRight = guesses[row] === labels[row];
      caption.textContent = `${guesses[row]} ${isRight ? "✓" : "✗"}`;
      caption.className = isRight ? "right" : "wrong";
      button.setAttribute("aria-label", `A handwritten ${labels[row]}, read as ${guesses[row]}`);
    }
    const right = labels.filter((label, row) => guesses[row] === label).length;
    say(
      "score",
      `The model reads ${right} of this tab’s ${labels.length} digits correctly. Pick one to see how sure it is.`,
    );
  }
}
