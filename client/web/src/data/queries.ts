/** Prepares unlabelled data for prediction, in the way that the training data was prepared. */

import type { Signature } from "../core/bundle.ts";
import { InputError } from "../core/errors.ts";
import type { Dataset } from "../core/tensors.ts";
import { normalise } from "./names.ts";
import { preprocess } from "./schema/preprocessing.ts";
import { FormatError, type TextFormat } from "./settings/format.ts";
import type { Schema } from "./settings/schema.ts";
import { readData, type Source } from "./sources.ts";

const LEAST_FOR_OWN_STATISTICS = 10; // examples

/** The model's inputs, preprocessed. No row is dropped, since each needs its own answer. */
export async function readQuery(
  source: Source,
  schema: Schema,
  signature: Signature,
  format: TextFormat = {},
): Promise<Dataset> {
  const inputs = signature.filter(({ target }) => !target);
  const missing = schema.missing === "drop" ? "refuse" : (schema.missing ?? "refuse");
  const read = (saved: TextFormat) =>
    readData(source, { ...schema, target: undefined, missing }, inputs, saved);
  const raw = await read(format).catch((error: unknown) => {
    if (!(error instanceof FormatError && format.columns)) throw error;
    // A table without a header has fewer columns if it lacks its targets.
    const targets = schema.target?.map(normalise) ?? [];
    return read({ ...format, columns: format.columns.filter((name) => !targets.includes(normalise(name))) });
  });
  if (schema.standardize === "site" && raw.summary.examples < LEAST_FOR_OWN_STATISTICS) {
    throw new InputError(
      `${raw.summary.source}: the model standardizes by each site's own statistics, ` +
        `so it needs at least ${LEAST_FOR_OWN_STATISTICS} examples at once`,
    );
  }
  return preprocess(raw, schema, inputs);
}
