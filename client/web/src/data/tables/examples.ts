/** Examples that are the rows of a table, or windows over them. */

import type { Field, Signature } from "../../core/bundle.ts";
import { Declined, InputError } from "../../core/errors.ts";
import { type Dataset, sizeOf, type Tensor } from "../../core/tensors.ts";
import { counted, listing } from "../names.ts";
import { valueNames } from "../schema/categories.ts";
import { cast, checkSize, conform, firstFault, hotIndex } from "../schema/conform.ts";
import { classCount } from "../schema/labels.ts";
import { item, range } from "../sequences.ts";
import { preprocesses, type Schema } from "../settings/schema.ts";
import { Columns } from "./columns.ts";
import type { Table } from "./table.ts";
import { cut, type Span } from "./windows.ts";

const MOST_PROBLEMS = 20;

/** A table's examples as the model's arrays, without the schema's preprocessing. */
export class TableExamples {
  readonly arrays: Dataset;
  /** The positions of the columns that the schema names. */
  readonly used: ReadonlySet<number>;
  /** What was left out or filled in. */
  readonly notes: readonly string[];
  readonly #table: Table;
  readonly #schema: Schema;
  readonly #columns: Columns;

  constructor(table: Table, schema: Schema, signature: Signature) {
    const { features = [], target = [], window } = schema;
    if (!table.length) throw new InputError(`${table.source}: the table has no rows`);
    const shares = shareOut(table.source, schema, signature);
    table.require([...features, ...target]);
    this.#table = table;
    this.#schema = schema;
    this.#columns = new Columns(table, schema);

    const all = window ? cut(table, window, target.length > 0) : range(table.length).map(single);
    const spans = this.#complete(all);
    const rawField = preprocesses(schema) ? signature[0] : undefined;
    this.arrays = Object.fromEntries(
      attemptAll(shares, ([field, names]) => {
        const places = spans.map((span) => (field.target ? span.targets : span.inputs));
        return [field.name, this.#tensor(field, names, places, field === rawField)];
      }),
    );
    const named = [...features, ...target, window?.time ?? "", window?.series ?? ""];
    this.used = new Set(named.flatMap((name) => table.matches(name)));
    this.notes = [...this.#leftOut(all.length, spans.length), ...this.#columns.notes];
  }

  #leftOut(before: number, kept: number): string[] {
    const unused = this.#table.headings.flatMap((heading, at) =>
      this.used.has(at) ? [] : heading || `the unnamed column ${at + 1}`,
    );
    const what = this.#schema.window ? "Windows" : "Rows";
    return [
      unused.length ? `Columns not used: ${listing(unused)}` : "",
      kept < before
        ? `${what} dropped for a missing value: ${counted(before - kept)} of ${counted(before)}`
        : "",
    ].filter(Boolean);
  }

  /** The examples to keep. Unless missing values are refused, one without its target is dropped. */
  #complete(spans: readonly Span[]): readonly Span[] {
    const { missing = "refuse", features = [], target = [] } = this.#schema;
    if (missing === "refuse") return spans;
    const completeness = (names: readonly string[]): ((row: number) => boolean) => {
      const flags = attemptAll(names, (name) =>
        this.#columns.presence(this.#table.position(name), target.includes(name)),
      );
      return (row) => flags.every((column) => column[row]);
    };
    const [hasInputs, hasTargets] = [completeness(missing === "drop" ? features : []), completeness(target)];
    const kept = spans.filter(({ inputs, targets }) => inputs.every(hasInputs) && targets.every(hasTargets));
    if (!kept.length) throw new InputError(`${this.#table.source}: every row has a missing value`);
    return kept;
  }

  /** A field's values. `places` has the rows of each example. */
  #tensor(field: Field, names: readonly string[], places: (readonly number[])[], raw: boolean): Tensor {
    const { classes, relabel } = this.#schema;
    const [count, isWhole] = [classCount(field), field.dtype === "int64"];
    const isLabel = count && names.length === 1 && (classes || relabel || isWhole);
    if (!isLabel && !(count === names.length && isWhole)) return this.#sideBySide(field, names, places, raw);
    const rows = places.map((own) => item(own, 0));
    const values = isLabel
      ? this.#columns.classes(this.#table.position(item(names, 0)), rows, field)
      : this.#fromOneHot(field, names, rows);
    return conform({ values, shape: [rows.length] }, field, `${this.#table.source}: column ${names[0]}`);
  }

  #fromOneHot(field: Field, names: readonly string[], rows: readonly number[]): Float64Array {
    const table = this.#table;
    const blocks = attemptAll(names, (name) =>
      this.#columns.block(table.position(name), rows, { ...field, high: 1 }),
    );
    return Float64Array.from(rows, (row, at) => {
      const hot = hotIndex(blocks.map((block) => block.value(at, 0)));
      if (hot >= 0) return hot;
      throw table.error(
        row,
        table.position(item(names, 0)),
        `${listing(names)} must have exactly one 1 to name a class`,
      );
    });
  }

  #sideBySide(field: Field, names: readonly string[], places: (readonly number[])[], raw: boolean): Tensor {
    const [table, schema] = [this.#table, this.#schema];
    // Windows overlap, so each row is converted once, and then found by its index among those in use.
    const indices = new Int32Array(table.length);
    for (const own of places) for (const row of own) indices[row] = 1;
    const rows = range(table.length).filter((row) => indices[row]);
    for (const [at, row] of rows.entries()) indices[row] = at;
    const blocks = attemptAll(names, (name) => this.#columns.block(table.position(name), rows, field));

    const [steps, width] = [item(places, 0).length, blocks.reduce((sum, block) => sum + block.width, 0)];
    const shape = [places.length, ...this.#exampleShape(field, names, steps * width)];
    checkSize(sizeOf(shape), table.source);
    const isTurned = schema.layout === "channels-first" && !field.target;
    const [stepStride, featureStride] = isTurned ? [1, steps] : [width, 1];
    const values = new Float64Array(sizeOf(shape));
    for (const [example, own] of places.entries()) {
      for (const [step, row] of own.entries()) {
        let at = example * steps * width + step * stepStride;
        for (const block of blocks) {
          for (let place = 0; place < block.width; place++, at += featureStride) {
            values[at] = block.value(item(indices, row), place);
          }
        }
      }
    }
    if (raw) return { values, shape };
    // What no one column shows: an event that is not 0 or 1, or a gap that preprocessing will not fill.
    const fault = (field.survival || schema.missing === "mean") && firstFault(values, field);
    if (fault) {
      const row = item(item(places, Math.floor(fault.at / (steps * width))), 0);
      throw table.error(
        row,
        table.position(item(names, names.length - 1)),
        `it has ${values[fault.at]}: ${fault.cause}`,
      );
    }
    return { values: cast(values, field), shape };
  }

  /** The shape of one example that has this many values. */
  #exampleShape(field: Field, names: readonly string[], size: number): number[] {
    const fixed = sizeOf(field.shape.map((length) => length ?? 1));
    const free = field.shape.filter((length) => length === null).length;
    if (free > 1 || (free ? size % fixed : size !== fixed)) {
      throw new InputError(
        `${this.#table.source}: the model's ${field.name} takes ${fixed} values, ` +
          `and the columns give ${size} (${listing(valueNames(names, this.#schema), 8)})`,
      );
    }
    return field.shape.map((length) => length ?? size / fixed);
  }
}

function single(row: number): Span {
  const rows = [row];
  return { inputs: rows, targets: rows };
}

/** Each field's columns. A single input or target takes all of its kind, and several take one each. */
function shareOut(source: string, schema: Schema, signature: Signature): [Field, readonly string[]][] {
  return signature.map((field) => {
    const key = field.target ? "target" : "features";
    const [names, alike] = [schema[key], signature.filter((other) => !other.target === !field.target)];
    if (!names) {
      throw new InputError(
        `${source}: a table's columns are matched by name, and the run names none in data.${key}`,
      );
    }
    if (alike.length === 1) return [field, names];
    if (alike.length === names.length) return [field, [item(names, alike.indexOf(field))]];
    const fields = listing(alike.map(({ name }) => name));
    throw new InputError(
      `data.${key} names ${names.length} columns, and the model needs one for each of ${fields}`,
    );
  });
}

/** Converts every item, so that one error can list all the problems, a line each. */
function attemptAll<T, U>(items: readonly T[], convert: (item: T) => U): U[] {
  const [results, problems] = [[] as U[], [] as string[]];
  for (const each of items) {
    try {
      results.push(convert(each));
    } catch (error) {
      if (!(error instanceof InputError) || error instanceof Declined) throw error;
      if (problems.push(error.message) === MOST_PROBLEMS) break;
    }
  }
  if (problems.length) throw new InputError([...new Set(problems)].join("\n"));
  return results;
}
