/**
 * Checks data against the model's signature before it reaches ONNX Runtime, which answers a label outside
 * the classes with a wrong number or a crash. Harmless differences are converted, and the rest refused.
 */

import type { Field } from "../../core/bundle.ts";
import { Declined, InputError } from "../../core/errors.ts";
import { sizeOf, type Tensor, type Values } from "../../core/tensors.ts";
import { counted } from "../names.ts";
import { item, range } from "../sequences.ts";

export type NumberArray = Values | Int8Array | Int16Array | Uint8ClampedArray | Uint16Array | Uint32Array;

/** Values of any number type, in row-major order. The first axis counts the examples. */
export interface NumberTensor {
  readonly values: NumberArray;
  readonly shape: readonly number[];
}

/** The most values in one field, which is 1 GiB in double precision. */
export const MAX_VALUES = 2 ** 27;

const FLOAT32_MAX = 3.4028234663852886e38;
const TYPES: Readonly<Record<string, { array: new (length: number) => Values; low: number; high: number }>> =
  {
    float32: { array: Float32Array, low: -FLOAT32_MAX, high: FLOAT32_MAX },
    float64: { array: Float64Array, low: -Number.MAX_VALUE, high: Number.MAX_VALUE },
    int64: { array: BigInt64Array, low: -(2 ** 63), high: 2 ** 63 - 1024 },
    int32: { array: Int32Array, low: -(2 ** 31), high: 2 ** 31 - 1 },
    uint8: { array: Uint8Array, low: 0, high: 255 },
    bool: { array: Uint8Array, low: 0, high: 1 },
  };

export function typeOf({ name, dtype }: Field) {
  const type = TYPES[dtype];
  if (!type) throw new Declined(`the model's ${name} is ${dtype}, which only a Python device can feed`);
  return type;
}

export function checkSize(size: number, place: string): void {
  if (size > MAX_VALUES) {
    throw new InputError(`${place} gives ${counted(size)} values, over the limit of ${counted(MAX_VALUES)}`);
  }
}

/** A copy of the values in a field's type. */
export function cast(values: NumberArray, field: Field): Values {
  const result = new (typeOf(field).array)(values.length);
  if (result instanceof BigInt64Array) {
    values.forEach((value, at) => {
      result[at] = typeof value === "bigint" ? value : BigInt(Math.trunc(value));
    });
  } else {
    result.set(values instanceof BigInt64Array ? doubles(values) : values);
  }
  return result;
}

/** A copy of the values in double precision. */
export function doubles(values: NumberArray): Float64Array {
  return values instanceof BigInt64Array ? Float64Array.from(values, Number) : new Float64Array(values);
}

/** The first value that a field cannot take: its index, and the reason. */
export function firstFault(values: NumberArray, field: Field): { at: number; cause: string } | undefined {
  const type = typeOf(field);
  const isWhole = !field.dtype.startsWith("float");
  const { low, high } = field.low !== undefined && field.high !== undefined ? { ...type, ...field } : type;
  const outside =
    field.high === undefined
      ? `that does not fit in ${field.dtype}`
      : field.target && isWhole
        ? `the model has ${high + 1} classes, labelled 0 to ${high}`
        : `the model takes ${low} to ${high} here`;
  for (let at = 0; at < values.length; at++) {
    const value = Number(values[at]);
    if (!Number.isFinite(value)) return { at, cause: "NaN and infinity cannot be used" };
    if (isWhole && !Number.isInteger(value)) return { at, cause: "the model needs whole numbers here" };
    if ((value < low || value > high) && value !== field.ignored) return { at, cause: outside };
    if (field.survival && at % 2 && value !== 0 && value !== 1) {
      return {
        at,
        cause: "Cox's target is the time and then the event, which is 1 if it happened and 0 if not",
      };
    }
  }
  return undefined;
}

/** One field's values, checked and converted. If `raw`, they keep their precision for preprocessing. */
export function conform(given: NumberTensor, field: Field, place: string, raw = false): Tensor {
  const { values, shape } = fromOneHot(given, field);
  const fitted = reshaped(shape, field, place);
  const fault = firstFault(values, field);
  if (fault) {
    const row = Math.floor(fault.at / sizeOf(shape.slice(1)));
    throw new InputError(`${place} has ${values[fault.at]} in row ${row}: ${fault.cause}`);
  }
  if (!raw) return { values: cast(values, field), shape: fitted };
  const isCompact = values instanceof Uint8Array || values instanceof Float32Array;
  return { values: isCompact ? values.slice() : doubles(values), shape: fitted };
}

/** Class numbers in place of one-hot rows. */
function fromOneHot(tensor: NumberTensor, field: Field): NumberTensor {
  const [count = 0, width = 0, ...more] = tensor.shape;
  const isClass = field.target && field.dtype === "int64" && field.high && !field.shape.length;
  if (!isClass || more.length || width - 1 !== field.high) return tensor;
  const flags = doubles(tensor.values);
  const values = Float64Array.from(range(count), (row) =>
    hotIndex(flags.subarray(row * width, (row + 1) * width)),
  );
  return values.includes(-1) ? tensor : { values, shape: [count] };
}

/** Where a one-hot row has its 1, or -1 if it is not one-hot. */
export function hotIndex(flags: Float64Array | readonly number[]): number {
  const hot = flags.indexOf(1);
  return flags.every((flag, at) => flag === 0 || at === hot) ? hot : -1;
}

/** The shape with axes of size one added or dropped. Any other difference would need a guess. */
function reshaped(shape: readonly number[], field: Field, place: string): readonly number[] {
  const fits = (have: readonly number[], want: Field["shape"]): boolean =>
    have.length === want.length && want.every((size, axis) => size === null || size === have[axis]);
  const [count = 0, ...own] = shape;
  if (fits(own, field.shape)) return [...shape];
  const essential = own.filter((size) => size !== 1);
  const wanted = field.shape.filter((size) => size !== 1);
  let next = 0;
  if (fits(essential, wanted)) {
    return [count, ...field.shape.map((size) => (size === 1 ? 1 : item(essential, next++)))];
  }
  const isTurned = !field.target && fits([...own.slice(-1), ...own.slice(0, -1)], field.shape);
  throw new InputError(
    `${place} has shape ${shapeText(shape)}, and the model needs ${shapeText([count, ...field.shape])}` +
      (isTurned ? "; move the channels from the last axis to axis 1" : ""),
  );
}

export function shapeText(shape: Field["shape"]): string {
  return `(${shape.map((size) => size ?? "any").join(", ")})`;
}
