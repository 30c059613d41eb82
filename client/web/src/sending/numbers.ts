/** Arithmetic that the codecs and the secure sum share, as NumPy does it. */

/** The nearest whole number, with halves going to the even one. */
export function roundToEven(value: number): number {
  const nearest = Math.round(value);
  return nearest - value === 0.5 && nearest % 2 !== 0 ? nearest - 1 : nearest;
}

/** The largest absolute value, or NaN if any is. */
export function magnitude(values: Float32Array): number {
  return values.reduce((largest, value) => Math.max(largest, Math.abs(value)), 0);
}
