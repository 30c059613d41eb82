/** Chooses the reader for a source of data. */

import type { Signature } from "../core/bundle.ts";
import { InputError } from "../core/errors.ts";
import type { Dataset } from "../core/tensors.ts";
import { type Arrays, asFrame, gatherArrays, IN_MEMORY } from "./arrays.ts";
import type { TextFormat } from "./settings/format.ts";
import type { Schema } from "./settings/schema.ts";
import { describe, preview, type Summary } from "./summary.ts";
import { readDelimited } from "./tables/delimited.ts";
import { TableExamples } from "./tables/examples.ts";
import { openText, type TableFile } from "./tables/file.ts";
import { Frame, type Row } from "./tables/frame.ts";
import type { Table } from "./tables/table.ts";

/** A device's data. Each kind can be sent to a Worker. */
export type Source = Arrays | readonly Row[] | TableFile;

/** The model's arrays before preprocessing, and what a person should know of them. */
export interface RawData {
  readonly arrays: Dataset;
  readonly summary: Summary;
}

/** Reads a source for a model. Every example is checked, so that none fails in the middle of a round. */
export async function readData(
  source: Source,
  schema: Schema,
  signature: Signature,
  format: TextFormat = {},
): Promise<RawData> {
  if (typeof source !== "object" || source === null) {
    throw new InputError(`data must be a file, a list of rows or arrays by name, and not ${typeof source}`);
  }
  const fromTable = (table: Table): RawData => {
    const { arrays, used, notes } = new TableExamples(table, schema, signature);
    const about = { source: table.source, form: table.form, notes, preview: preview(table, used) };
    return { arrays, summary: { ...about, ...describe(arrays, schema, signature) } };
  };
  if (source instanceof Blob || source instanceof Uint8Array || source instanceof ArrayBuffer) {
    return fromTable(readDelimited(await openText(source, format.encoding), format));
  }
  if (isRows(source)) return fromTable(Frame.ofRows(IN_MEMORY, source));
  const frame = asFrame(source, schema, signature);
  if (frame) return fromTable(frame);
  const arrays = gatherArrays(source, schema, signature);
  const about = { source: IN_MEMORY, form: "arrays in memory", notes: [] };
  return { arrays, summary: { ...about, ...describe(arrays, schema, signature) } };
}

function isRows(source: Source): source is readonly Row[] {
  return Array.isArray(source);
}
