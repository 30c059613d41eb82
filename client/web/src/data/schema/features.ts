/** Which values share a mean and a deviation: those of one feature, one channel or one target. */

import type { Field, Signature } from "../../core/bundle.ts";
import { InputError } from "../../core/errors.ts";
import { type Dataset, sizeOf, type Tensor } from "../../core/tensors.ts";
import { item } from "../sequences.ts";
import type { Schema } from "../settings/schema.ts";

/** A field's values, in which `width` features take turns, each for a `run` of neighbouring values. */
export interface Features extends Tensor {
  readonly field: Field;
  readonly width: number;
  readonly run: number;
}

/** The feature to which the value at an index belongs. */
export function featureAt({ width, run }: Features, at: number): number {
  return Math.floor(at / run) % width;
}

/** The model's first input, by feature, or by channel for a picture. */
export function inputFeatures(arrays: Dataset, schema: Schema, signature: Signature): Features {
  const field = item(signature, 0);
  const tensor = tensorOf(arrays, field);
  const axis = channelAxis(schema, field.shape);
  return { ...tensor, field, width: field.shape[axis] ?? 1, run: sizeOf(tensor.shape.slice(axis + 2)) };
}

/** The target that can be standardized, with a feature for each value of a vector. */
export function targetFeatures(arrays: Dataset, signature: Signature): Features {
  const [field, another] = signature.filter(({ target }) => target);
  if (!field || another || field.high !== undefined || field.survival || field.dtype !== "float32") {
    throw new InputError(
      "the schema standardizes the target, and the model has no one target that is a quantity",
    );
  }
  return {
    ...tensorOf(arrays, field),
    field,
    width: field.shape.length === 1 ? field.shape[0] || 1 : 1,
    run: 1,
  };
}

export function tensorOf(arrays: Dataset, { name }: Field): Tensor {
  const tensor = arrays[name];
  if (!tensor) throw new InputError(`the data was read for another model, and has no ${name}`);
  return tensor;
}

/** The axis of one example that holds its channels or features: the first or the last, usually by its shape. */
function channelAxis({ layout }: Schema, shape: Field["shape"]): number {
  const likeness = (size?: number | null): number => (size === 1 || size === 3 ? 2 : Number(size === 4));
  const isFirst = layout
    ? layout === "channels-first"
    : shape.length > 2 && likeness(shape[0]) >= likeness(shape.at(-1));
  return isFirst ? 0 : shape.length - 1;
}
