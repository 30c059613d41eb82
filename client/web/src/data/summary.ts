/** Describes what was read from a site's data, for a person to check. It never leaves the device. */

import type { Field, Signature } from "../core/bundle.ts";
import { countOf, type Dataset, type Values } from "../core/tensors.ts";
import { valueNames } from "./schema/categories.ts";
import { tensorOf } from "./schema/features.ts";
import { classCount } from "./schema/labels.ts";
import { range } from "./sequences.ts";
import type { Schema } from "./settings/schema.ts";
import type { Table } from "./tables/table.ts";

export interface Summary {
  readonly source: string;
  /** How it was stored, in words. */
  readonly form: string;
  readonly examples: number;
  /** The least and greatest value of each input, and of each target that is a quantity. NaN if it has none. */
  readonly ranges: readonly { name: string; isTarget: boolean; least: number; most: number }[];
  readonly classes: readonly { name: string; count: number }[];
  readonly preview?: Preview;
  /** What was left out or filled in. */
  readonly notes: readonly string[];
}

/** A table's first rows as they are written, and whether the run uses each column. */
export interface Preview {
  readonly headings: readonly string[];
  readonly used: readonly boolean[];
  readonly rows: readonly (readonly string[])[];
}

const PREVIEW_ROWS = 5;

export function describe(
  arrays: Dataset,
  schema: Schema,
  signature: Signature,
): Pick<Summary, "examples" | "ranges" | "classes"> {
  const values = (field: Field): Values => tensorOf(arrays, field).values;
  return {
    examples: countOf(arrays),
    ranges: signature.flatMap((field) =>
      classCount(field) ? [] : ranges(values(field), field, schema, signature),
    ),
    classes: signature.flatMap((field) => tally(values(field), field, schema)),
  };
}

export function preview(table: Table, used: ReadonlySet<number>): Preview {
  const { headings, length } = table;
  return {
    headings,
    used: headings.map((_, column) => used.has(column)),
    rows: range(Math.min(length, PREVIEW_ROWS)).map((row) =>
      headings.map((_, column) => table.shown(row, column)),
    ),
  };
}

function ranges(values: Values, field: Field, schema: Schema, signature: Signature): Summary["ranges"] {
  const isTarget = Boolean(field.target);
  const columns = valueNames((isTarget ? schema.target : schema.features) ?? [], schema);
  const isAlone = signature.filter((other) => Boolean(other.target) === isTarget).length === 1;
  const names =
    isAlone && field.shape.length === 1 && field.shape[0] === columns.length ? columns : [field.name];
  return names.map((name, first) => {
    let [least, most] = [Number.NaN, Number.NaN];
    for (let at = first; at < values.length; at += names.length) {
      const value = Number(values[at]);
      if (value < least || Number.isNaN(least)) least = value;
      if (value > most || Number.isNaN(most)) most = value;
    }
    return { name, isTarget, least, most };
  });
}

function tally(values: Values, field: Field, schema: Schema): Summary["classes"] {
  const classes = range(classCount(field) ?? 0).map((at) => ({
    name: String(schema.classes?.[at] ?? at),
    count: 0,
  }));
  for (const label of classes.length ? values : []) {
    const own = classes[Math.round(Number(label))];
    if (own) own.count++;
  }
  return classes;
}
