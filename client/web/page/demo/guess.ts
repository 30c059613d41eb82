/** Shows what the model makes of one digit: its guess, and its ten probabilities. */

import type { Answer } from "../../src/index.ts";
import { Bar } from "../bars.ts";
import { byId, say } from "../dom.ts";

export type Reading = Extract<Answer, { kind: "class" }>;

export class Guess {
  readonly #bars = Array.from({ length: 10 }, (_, digit) => new Bar(`${digit}`));

  constructor() {
    byId("probabilities").append(...this.#bars.map(({ element }) => element));
  }

  show({ label, probabilities }: Reading, round: number): void {
    const percent = (digit: number): string => `${Math.round(100 * (probabilities[digit] ?? 0))}%`;
    for (const [digit, bar] of this.#bars.entries()) bar.show(probabilities[digit] ?? 0, percent(digit));
    say("guess", `${label}`);
    const when = round ? `After round ${round}` : "Before any training";
    say("guess-status", `${when}, the model reads this as ${label}, and is ${percent(Number(label))} sure.`);
  }

  clear(why: string): void {
    for (const bar of this.#bars) bar.show(0, "–");
    say("guess", "?");
    say("guess-status", why);
  }
}
