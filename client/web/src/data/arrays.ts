/** Examples that are typed arrays already. */

import type { Field, Signature } from "../core/bundle.ts";
import { Declined, InputError } from "../core/errors.ts";
import { type Dataset, sizeOf } from "../core/tensors.ts";
import { listing } from "./names.ts";
import { numberOf } from "./numerals.ts";
import { checkSize, conform, type NumberTensor, shapeText } from "./schema/conform.ts";
import { asText, classCount, numbered, relabelled } from "./schema/labels.ts";
import { item } from "./sequences.ts";
import { preprocesses, type Schema } from "./settings/schema.ts";
import { Frame } from "./tables/frame.ts";

/** Arrays by the model's names, or as `x` and `y`, or one for each of the schema's columns. */
export type Arrays = Readonly<Record<string, NumberTensor>>;

export const IN_MEMORY = "the data";
const IGNORED = -100; // the label of a token that has no loss, as in PyTorch

/** The model's arrays, without the schema's preprocessing. */
export function gatherArrays(arrays: Arrays, schema: Schema, signature: Signature): Dataset {
  if (schema.window)
    throw new InputError(`${IN_MEMORY}: the run cuts a table's rows into windows, and these are arrays`);
  const found = signature.map((field) => ({ field, key: keyOf(field, arrays, schema, signature) }));
  checkCounts(
    arrays,
    found.map(({ key }) => key),
  );
  // Numbers are class numbers, unless the classes are themselves named by numbers.
  const areNamed = schema.relabel || schema.classes?.some((name) => numberOf(asText(name)) !== undefined);
  return Object.fromEntries(
    found.map(({ field, key }, at) => {
      const place = `${IN_MEMORY}: array ${key}`;
      let { values, shape } = checked(arrays, key);
      if (areNamed && classCount(field) && values.length === shape[0]) {
        const labels = relabelled([...values].map(asText), schema);
        values = numbered(
          labels,
          schema,
          field,
          (row, cause) => new InputError(`${place}: row ${row}: ${cause}`),
        );
        shape = [values.length];
      }
      return [field.name, conform({ values, shape }, field, place, at === 0 && preprocesses(schema))];
    }),
  );
}

/** The arrays as a table, if they go by the schema's column names and not by the model's names. */
export function asFrame(arrays: Arrays, schema: Schema, signature: Signature): Frame | undefined {
  const has = (name: string): boolean => Object.hasOwn(arrays, name);
  const isUsual = namesFor(item(signature, 0), signature).some(has);
  if (!schema.features || isUsual || ![...schema.features, ...(schema.target ?? [])].some(has))
    return undefined;
  const names = Object.keys(arrays);
  checkCounts(arrays, names);
  const columns = names.map((name) => {
    const { values, shape } = checked(arrays, name);
    if (values.length === shape[0]) return values;
    throw new Declined(
      `${IN_MEMORY}: column ${name} has several values in a row, which only a Python device reads`,
    );
  });
  return new Frame(IN_MEMORY, names, item(columns, 0).length, (row, column) => columns[column]?.[row]);
}

/** The name of the array that holds a field. */
function keyOf(field: Field, arrays: Arrays, schema: Schema, signature: Signature): string {
  const has = (name: string): boolean => Object.hasOwn(arrays, name);
  const stated = field.target && isAlone(field, signature) ? (schema.target?.filter(has) ?? []) : [];
  const names = stated.length === 1 ? stated : namesFor(field, signature);
  const key = names.find(has);
  if (key !== undefined) return key;
  throw new InputError(
    `${IN_MEMORY}: no array named ${names.join(" or ")}; it has ${listing(Object.keys(arrays))}`,
  );
}

/** The names that a field's array may have: its own, and x, y or target where that is unambiguous. */
function namesFor(field: Field, signature: Signature): string[] {
  const aliases = field.target ? ["target", "y", ...(field.ignored === IGNORED ? ["labels"] : [])] : ["x"];
  const isFree = (alias: string): boolean => signature.every(({ name }) => name !== alias);
  return [field.name, ...(isAlone(field, signature) ? aliases.filter(isFree) : [])];
}

function isAlone(field: Field, signature: Signature): boolean {
  return signature.every((other) => other === field || !other.target !== !field.target);
}

/** An array, once it is known to be what its type promises, which plain JavaScript may not keep. */
function checked(arrays: Arrays, key: string): NumberTensor {
  const [place, { values, shape }] = [`${IN_MEMORY}: array ${key}`, { ...arrays[key] }];
  const isShape = Array.isArray(shape) && shape.every((size) => Number.isInteger(size) && size >= 0);
  if (!(values && ArrayBuffer.isView(values) && isShape)) {
    throw new InputError(`${place} must be { values, shape }: a typed array, and a list of whole numbers`);
  }
  if (values.length !== sizeOf(shape)) {
    throw new InputError(`${place} has ${values.length} values, which is not the shape ${shapeText(shape)}`);
  }
  if (!shape.length || !values.length)
    throw new InputError(`${place} has no examples: its shape is ${shapeText(shape)}`);
  checkSize(values.length, place);
  return { values, shape };
}

function checkCounts(arrays: Arrays, keys: readonly string[]): void {
  const counts = keys.map((key) => checked(arrays, key).shape[0]);
  if (new Set(counts).size > 1) {
    const sizes = listing(keys.map((key, at) => `${key} has ${counts[at]}`));
    throw new InputError(`${IN_MEMORY}: the arrays must hold the same number of examples, but ${sizes}`);
  }
}
