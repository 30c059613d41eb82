/** Scales and standardizes the model's first input, and a target that is a quantity. */

import type { Signature } from "../../core/bundle.ts";
import { FedortError, InputError } from "../../core/errors.ts";
import type { Dataset } from "../../core/tensors.ts";
import { item } from "../sequences.ts";
import { awaitsStatistics, preprocesses, type Schema, scalesTarget } from "../settings/schema.ts";
import type { RawData } from "../sources.ts";
import { cast, doubles, typeOf } from "./conform.ts";
import { type Features, featureAt, inputFeatures, targetFeatures } from "./features.ts";
import { forSite } from "./statistics.ts";

/** The arrays to feed the model, under a schema that awaits no statistics. */
export function preprocess(raw: RawData, schema: Schema, signature: Signature): Dataset {
  if (awaitsStatistics(schema)) throw new FedortError("the run's means and deviations are not known yet");
  const own = forSite(raw, schema, signature);
  const hasTarget = signature.some(({ target }) => target);
  return {
    ...raw.arrays,
    ...(preprocesses(own) &&
      standardized(inputFeatures(raw.arrays, own, signature), own.mean, own.std, own.scale)),
    ...(scalesTarget(own) &&
      hasTarget &&
      standardized(targetFeatures(raw.arrays, signature), own.target_mean, own.target_std)),
  };
}

/** Works in double precision, so that a feature far from zero keeps its digits until it is centred. */
function standardized(
  features: Features,
  means: readonly number[] = [0],
  deviations: readonly number[] = [1],
  scale = 1,
): Dataset {
  const { field, shape, width } = features;
  if ([means, deviations].some(({ length }) => length !== 1 && length !== width)) {
    throw new InputError(`the schema's means and deviations do not fit the ${width} values of ${field.name}`);
  }
  const [values, { high }] = [doubles(features.values), typeOf(field)];
  values.forEach((value, at) => {
    const feature = featureAt(features, at);
    const centred = value * scale - item(means, feature % means.length);
    const result = centred / item(deviations, feature % deviations.length);
    if (Math.abs(result) > high)
      throw new InputError(`standardizing makes a value too large for ${field.dtype}`);
    values[at] = Number.isNaN(result) ? 0 : result; // a missing value becomes the mean
  });
  return { [field.name]: { values: cast(values, field), shape } };
}
