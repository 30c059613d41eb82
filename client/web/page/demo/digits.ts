/** Digits of 8×8 pixels, each from 0 for paper to 1 for ink. */

export const SIDE = 8;
export const PIXELS = SIDE * SIDE;

export type Point = readonly [x: number, y: number];
export type Stroke = readonly Point[];

// The UCI optical digits were cropped, centred and scaled to the height of a 32×32 bitmap, and the ink in each 4×4
// block was counted. They are about 20 pixels wide, in a thick pen, and a thin figure such as 1 is thicker still.
const [BITMAP, BLOCK] = [32, 4];
const WIDEST = 21;
const [PEN, THICKEST] = [5.5, 10];

/** A drawing as such a digit. */
export function digitOf(strokes: readonly Stroke[]): Float32Array {
  const [across, down] = [extent(strokes, 0), extent(strokes, 1)];
  const pen = Math.max(PEN, THICKEST - (10 * across.size) / down.size);
  const tall = (BITMAP - pen + 1) / down.size;
  const wide = Math.min(tall, (WIDEST - pen) / across.size);
  const place = ([x, y]: Point): Point => [
    BITMAP / 2 + (x - across.middle) * wide,
    BITMAP / 2 + (y - down.middle) * tall,
  ];
  const context = contextOf(
    Object.assign(document.createElement("canvas"), { width: BITMAP, height: BITMAP }),
  );
  trace(
    context,
    strokes.map((stroke) => stroke.map(place)),
    pen,
  );

  const { data } = context.getImageData(0, 0, BITMAP, BITMAP);
  return new Float32Array(PIXELS).map((_, block) => {
    const corner = BLOCK * (Math.floor(block / SIDE) * BITMAP + (block % SIDE));
    let inked = 0;
    for (let at = 0; at < BLOCK * BLOCK; at++) {
      const alpha = data[4 * (corner + Math.floor(at / BLOCK) * BITMAP + (at % BLOCK)) + 3] ?? 0;
      inked += Number(alpha > 127);
    }
    return inked / BLOCK ** 2;
  });
}

function extent(strokes: readonly Stroke[], axis: 0 | 1): { middle: number; size: number } {
  const places = strokes.flat().map((point) => point[axis]);
  const [low, high] = [Math.min(...places), Math.max(...places)];
  return { middle: (low + high) / 2, size: Math.max(high - low, 1) };
}

/** Draws strokes with a round pen. */
export function trace(context: CanvasRenderingContext2D, strokes: readonly Stroke[], pen: number): void {
  Object.assign(context, { lineWidth: pen, lineCap: "round", lineJoin: "round" });
  for (const stroke of strokes) {
    context.beginPath();
    for (const [x, y] of [...stroke.slice(0, 1), ...stroke]) context.lineTo(x, y); // twice makes a dot
    context.stroke();
  }
}

/** Shows a digit on a canvas of 8×8, in black. The style sheet inverts it in the dark. */
export function paint(canvas: HTMLCanvasElement, digit: Float32Array): void {
  const image = new ImageData(SIDE, SIDE);
  for (const [at, ink] of digit.entries()) image.data[4 * at + 3] = 255 * ink;
  contextOf(canvas).putImageData(image, 0, 0);
}

export function contextOf(canvas: HTMLCanvasElement): CanvasRenderingContext2D {
  const context = canvas.getContext("2d");
  if (!context) throw new Error("this browser cannot draw");
  return context;
}
