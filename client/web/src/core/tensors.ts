/** Arrays with shapes, and a model's inputs as such arrays. */

export type Values = Float32Array | BigInt64Array | Int32Array | Uint8Array | Float64Array;

/** Values in row-major order. In a dataset, the first axis counts the examples. */
export interface Tensor<V extends Values = Values> {
  readonly values: V;
  readonly shape: readonly number[];
}

/** One tensor for each field of the model's signature, in that field's type and ready to feed. */
export type Dataset = Readonly<Record<string, Tensor>>;

export function sizeOf(shape: readonly number[]): number {
  return shape.reduce((size, length) => size * length, 1);
}

export function countOf(data: Dataset): number {
  return Object.values(data)[0]?.shape[0] ?? 0;
}
