/** A canvas to draw on with a mouse, a finger or a pen. */

import { byId } from "../dom.ts";
import { contextOf, type Point, type Stroke, trace } from "./digits.ts";

const PEN = 34;

export class Pad {
  readonly #canvas = byId("pad", HTMLCanvasElement);
  #strokes: Point[][] = [];

  /** `onDraw` is given all the strokes, whenever they change. */
  constructor(onDraw: (strokes: readonly Stroke[]) => void) {
    const canvas = this.#canvas;
    const extend = ({ offsetX, offsetY }: PointerEvent): void => {
      const scale = canvas.width / canvas.clientWidth;
      this.#strokes.at(-1)?.push([offsetX * scale, offsetY * scale]);
      this.#redraw();
      onDraw(this.#strokes);
    };
    canvas.addEventListener("pointerdown", (event) => {
      if (!event.isPrimary || event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#strokes.push([]);
      extend(event);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (event.isPrimary && canvas.hasPointerCapture(event.pointerId)) extend(event);
    });
  }

  clear(): void {
    this.#strokes = [];
    this.#redraw();
  }

  #redraw(): void {
    const context = contextOf(this.#canvas);
    context.clearRect(0, 0, this.#canvas.width, this.#canvas.height);
    trace(context, this.#strokes, PEN);
    byId("pad-hint").hidden = this.#strokes.length > 0;
  }
}
