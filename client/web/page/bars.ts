/** One row of a bar chart: a name, a bar and a figure. */

import { make } from "./dom.ts";

export class Bar {
  readonly element: HTMLElement;
  readonly #bar = make("span", { class: "bar" });
  readonly #figure = make("span");

  constructor(name: string) {
    this.element = make("li", {}, make("span", {}, name), this.#bar, this.#figure);
  }

  show(share: number, figure: string): this {
    this.#bar.style.setProperty("--share", String(share));
    this.#figure.textContent = figure;
    return this;
  }
}
