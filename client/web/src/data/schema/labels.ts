/** Maps labels as they are written to class numbers that are the same at every site. */

import type { Field } from "../../core/bundle.ts";
import type { InputError } from "../../core/errors.ts";
import { listing, normalise, quoted, strip, tidy } from "../names.ts";
import { isMissing, numberOf } from "../numerals.ts";
import { item, range } from "../sequences.ts";
import type { Label, Schema } from "../settings/schema.ts";

export type Cell = string | number | bigint | boolean | null | undefined;

/** A cell or a label as text, spelled as Python spells it. A missing one is empty. */
export function asText(cell: Cell): string {
  if (typeof cell === "boolean") return cell ? "True" : "False";
  return cell === null || cell === undefined || Number.isNaN(cell) ? "" : strip(String(cell));
}

/** How many classes a target has, if it holds one label for each example. */
export function classCount({ target, shape, high }: Field): number | undefined {
  return target && shape.every((size) => size === 1) && high !== undefined ? high + 1 : undefined;
}

/** A label's key for comparisons that ignore spacing, letter case and the spelling of a number. */
export function keyOf(label: string): string {
  return String(numberOf(label) ?? normalise(label));
}

/** A function that gives a label's index in `classes`, if it has one. The closest spelling wins. */
export function finder(classes: readonly Label[]): (label: string) => number | undefined {
  const exact = new Map<string, number>();
  const loose = new Map<string, number | undefined>();
  for (const [at, name] of classes.map(asText).entries()) {
    exact.set(tidy(name), at);
    loose.set(keyOf(name), loose.has(keyOf(name)) ? undefined : at); // such as the classes "a" and "A"
  }
  const known = new Map<string, number | undefined>(); // a column has few labels, and many rows
  return (label) => {
    if (!known.has(label)) known.set(label, exact.get(tidy(label)) ?? loose.get(keyOf(label)));
    return known.get(label);
  };
}

/** The labels, with those that the schema renames replaced. */
export function relabelled(labels: readonly string[], { relabel }: Schema): readonly string[] {
  if (!relabel) return labels;
  const [find, names] = [finder(Object.keys(relabel)), Object.values(relabel).map(asText)];
  return labels.map((label) => names[find(label) ?? -1] ?? label);
}

/** Whether each label is there. One that is empty or a mark such as NA is not, unless that is a class. */
export function arePresent(labels: readonly string[], classes: readonly Label[]): boolean[] {
  const find = finder(classes);
  return labels.map((label) => !isMissing(label) || find(label) !== undefined);
}

/** Each label's class number. Without classes in the schema, the labels must be those numbers already. */
export function numbered(
  labels: readonly string[],
  { classes }: Schema,
  field: Field,
  error: (at: number, cause: string) => InputError,
): Float64Array {
  const high = field.high ?? 0;
  const find = finder(classes ?? range(high + 1));
  return Float64Array.from(labels.keys(), (at) => {
    const label = item(labels, at);
    const found = find(label);
    if (found !== undefined) return found;
    if (field.ignored !== undefined && numberOf(label) === field.ignored) return field.ignored;
    const known = classes ? `one of the classes: ${listing(classes)}` : `a class number from 0 to ${high}`;
    throw error(at, label ? `${quoted(label)} is not ${known}` : "the cell is empty");
  });
}
