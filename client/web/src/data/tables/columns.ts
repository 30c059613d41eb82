/** Turns a table's columns into numbers under the schema, and counts what it had to fill in. */

import type { Field } from "../../core/bundle.ts";
import { Declined } from "../../core/errors.ts";
import { counted, listing, quoted } from "../names.ts";
import { isMissing } from "../numerals.ts";
import { categoriesOf } from "../schema/categories.ts";
import { firstFault } from "../schema/conform.ts";
import { arePresent, finder, numbered, relabelled } from "../schema/labels.ts";
import { item } from "../sequences.ts";
import type { Label, Schema } from "../settings/schema.ts";
import { PICTURE } from "./file.ts";
import type { Table } from "./table.ts";

/** A column's values for some rows: one for each, or one for each category. */
export interface Block {
  readonly width: number;
  /** NaN stands for a value that preprocessing will replace with the mean. */
  value(at: number, place: number): number;
}

const [ABSENT, UNSEEN] = [-1, -2];

export class Columns {
  readonly #table: Table;
  readonly #schema: Schema;
  readonly #unseen: string[] = [];
  #filled = 0;

  constructor(table: Table, schema: Schema) {
    this.#table = table;
    this.#schema = { missing: "refuse", unseen: "zeros", ...schema };
  }

  get notes(): string[] {
    return [...(this.#filled ? [`Missing values filled in: ${counted(this.#filled)}`] : []), ...this.#unseen];
  }

  /** Whether each of the table's rows has a value in a column. */
  presence(column: number, isTarget: boolean): boolean[] {
    const [table, schema, options] = [this.#table, this.#schema, this.#categories(column)];
    if (!isTarget && !options.length) {
      this.#declinePictures(column);
      return Array.from(table.numbers(column, true), (value) => !Number.isNaN(value));
    }
    const labels = isTarget ? relabelled(table.text(column), schema) : table.text(column);
    return arePresent(labels, options.length ? options : (schema.classes ?? []));
  }

  /** The class numbers of the labels in these rows. */
  classes(column: number, rows: readonly number[], field: Field): Float64Array {
    const table = this.#table;
    const labels = rows.map((row) => table.cell(row, column));
    const error = (at: number, cause: string) => table.error(item(rows, at), column, cause);
    return numbered(relabelled(labels, this.#schema), this.#schema, field, error);
  }

  block(column: number, rows: readonly number[], field: Field): Block {
    if (!field.target) this.#declinePictures(column);
    const options = this.#categories(column);
    return options.length ? this.#oneHot(column, rows, field, options) : this.#numbers(column, rows, field);
  }

  #numbers(column: number, rows: readonly number[], field: Field): Block {
    const { missing } = this.#schema;
    const all = this.#table.numbers(column, missing !== "refuse");
    const own = Float64Array.from(rows, (row) => item(all, row));
    const filled = own.map((value) => {
      if (!Number.isNaN(value)) return value;
      this.#filled++;
      return typeof missing === "number" ? missing : 0;
    });
    const fault = firstFault(filled, { ...field, survival: false });
    if (fault)
      throw this.#table.error(item(rows, fault.at), column, `it has ${filled[fault.at]}: ${fault.cause}`);
    const values = missing === "mean" ? own : filled;
    return { width: 1, value: (at) => item(values, at) };
  }

  #oneHot(column: number, rows: readonly number[], field: Field, options: readonly Label[]): Block {
    const [table, { missing, unseen }, find] = [this.#table, this.#schema, finder(options)];
    const fills = missing !== "refuse" && missing !== "drop" && !field.target;
    const strange: string[] = [];
    const places = Int32Array.from(rows, (row) => {
      const word = table.cell(row, column);
      const place = find(word);
      if (place !== undefined) return place;
      if (isMissing(word) ? !fills : unseen === "refuse") {
        const cause = `${quoted(word)} is not one of its categories: ${listing(options)}`;
        throw table.error(row, column, word ? cause : "the cell is empty");
      }
      if (isMissing(word)) {
        this.#filled++;
        return ABSENT;
      }
      strange.push(word);
      return unseen === "other" ? (find("other") ?? UNSEEN) : UNSEEN;
    });
    if (strange.length) {
      this.#unseen.push(
        `Values of ${table.headings[column]} outside its categories (${listing(options, 8)}), read as ${unseen}: ` +
          `${counted(strange.length)} of ${counted(rows.length)} (${listing([...new Set(strange)].map(quoted), 3)})`,
      );
    }
    const absent = missing === "mean" ? Number.NaN : 0;
    return {
      width: options.length,
      value: (at, place) => (places[at] === ABSENT ? absent : Number(places[at] === place)),
    };
  }

  #categories(column: number): readonly Label[] {
    return categoriesOf(this.#schema, (name) => this.#table.matches(name).includes(column));
  }

  #declinePictures(column: number): void {
    const table = this.#table;
    if (PICTURE.test(table.cell(0, column))) {
      throw new Declined(
        `${table.source}: column ${table.headings[column]} names pictures, which only a Python device reads`,
      );
    }
  }
}
