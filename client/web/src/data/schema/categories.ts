/** The categories of the columns that are one-hot encoded. */

import { normalise } from "../names.ts";
import type { Label, Schema } from "../settings/schema.ts";
import { asText, keyOf } from "./labels.ts";

/** A column's categories, if it has any. Where unseen ones become "other", that is among them. */
export function categoriesOf(schema: Schema, isColumn: (name: string) => boolean): readonly Label[] {
  const options = Object.entries(schema.categories ?? {}).find(([name]) => isColumn(name))?.[1];
  if (!options) return [];
  const lacksOther = schema.unseen === "other" && !options.some((name) => keyOf(asText(name)) === "other");
  return lacksOther ? [...options, "other"] : options;
}

/** The names of the values that these columns give. */
export function valueNames(columns: readonly string[], schema: Schema): string[] {
  return columns.flatMap((column) => {
    const options = categoriesOf(schema, (name) => normalise(name) === normalise(column));
    return options.length ? options.map((option) => `${column} = ${option}`) : [column];
  });
}
