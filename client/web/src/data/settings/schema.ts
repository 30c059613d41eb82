/** The schema: how any site's data becomes the model's input. docs/data.md describes its keys. */

import * as v from "valibot";
import { Declined } from "../../core/errors.ts";
import { Count, decode, listOf } from "./decode.ts";

const Amount = v.pipe(v.number(), v.minValue(-3e38), v.maxValue(3e38));
const Positive = v.pipe(Amount, v.gtValue(0));
// JSON.parse would round a larger whole number, and so perhaps merge two labels.
const Exact = v.pipe(v.number(), v.minValue(Number.MIN_SAFE_INTEGER), v.maxValue(Number.MAX_SAFE_INTEGER));
const Label = v.union([v.string(), v.boolean(), Exact]);

/** A mapping from any names. Valibot's own `record` would drop one such as "constructor". */
function mappingTo<T extends v.GenericSchema>(entry: T) {
  return v.custom<Readonly<Record<string, v.InferOutput<T>>>>(
    (value) => value instanceof Object && !Array.isArray(value) && v.is(v.array(entry), Object.values(value)),
    "it is no table of labels",
  );
}

const Window = v.strictObject({
  length: Count,
  horizon: v.optional(v.pipe(v.number(), v.safeInteger(), v.minValue(0))),
  steps: v.optional(Count),
  stride: v.optional(Count),
  time: v.optional(v.string()),
  series: v.optional(v.string()),
});

const Keys = v.partial(
  v.strictObject({
    target: listOf(v.string()),
    features: listOf(v.string()),
    ignore: v.array(v.string()),
    classes: listOf(Label),
    relabel: mappingTo(Label),
    categories: mappingTo(v.pipe(v.array(Label), v.readonly())),
    unseen: v.picklist(["zeros", "other", "refuse"]),
    window: Window,
    missing: v.union([v.picklist(["refuse", "drop", "mean"]), Amount]),
    scale: Positive,
    mean: listOf(Amount),
    std: listOf(Positive),
    standardize: v.union([v.literal("site"), v.boolean()]),
    standardize_target: v.boolean(),
    target_mean: listOf(Amount),
    target_std: listOf(Positive),
    layout: v.picklist(["channels-first", "channels-last"]),
    // These three say how files of pictures become arrays, so arrays need none of them.
    image_size: listOf(Count),
    resize: v.picklist(["stretch", "crop"]),
    channels: v.picklist(["rgb", "bgr"]),
  }),
);

export type Label = v.InferOutput<typeof Label>;
export type Window = v.InferOutput<typeof Window>;
export type Schema = Readonly<v.InferOutput<typeof Keys>>;

const PYTHON_ONLY = {
  tokenizer: "turns text into tokens",
  augment: "changes each batch at random",
};

/** Decodes `schema_json`. A key that is unknown or cannot be honoured is declined, never passed over. */
export function decodeSchema(json: string | Uint8Array): Schema {
  const keys = decode(v.looseObject({}), json, "a schema");
  for (const [key, what] of Object.entries(PYTHON_ONLY)) {
    if (key in keys) throw new Declined(`the run ${what} (data.${key}), which only a Python device can do`);
  }
  return decode(Keys, json, "a schema");
}

export function measuresFeatures(schema: Schema): boolean {
  return schema.standardize === true && !schema.mean;
}

export function measuresTarget(schema: Schema): boolean {
  return Boolean(schema.standardize_target) && !schema.target_mean;
}

/** Whether means and deviations have still to be measured across the clients. */
export function awaitsStatistics(schema: Schema): boolean {
  return measuresFeatures(schema) || measuresTarget(schema);
}

/** Whether the model's first input is scaled or standardized. */
export function preprocesses(schema: Schema): boolean {
  return Boolean(schema.scale || schema.mean || schema.std || schema.standardize);
}

export function scalesTarget(schema: Schema): boolean {
  return Boolean(schema.target_mean || schema.target_std || schema.standardize_target);
}

/** Whether data that was read under one schema serves the other too, as when only the statistics arrived. */
export function readsAlike(one: Schema, other: Schema): boolean {
  const unmeasured = ({ mean, std, target_mean, target_std, ...rest }: Schema): string =>
    JSON.stringify([
      rest,
      rest.standardize || [mean, std],
      rest.standardize_target || [target_mean, target_std],
    ]);
  return unmeasured(one) === unmeasured(other);
}
