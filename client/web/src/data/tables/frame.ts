/** A table in memory, whose cells have types: rows as objects, or an array for each column. */

import { Declined } from "../../core/errors.ts";
import { quoted } from "../names.ts";
import { isUnclear, parse } from "../numerals.ts";
import { asText, type Cell } from "../schema/labels.ts";
import { item } from "../sequences.ts";
import { Table } from "./table.ts";

export type Row = Readonly<Record<string, Cell>>;

export class Frame extends Table {
  readonly #fetch: (row: number, column: number) => Cell;

  constructor(source: string, names: string[], length: number, fetch: (row: number, column: number) => Cell) {
    super(source, "a table in memory", names, length);
    this.#fetch = fetch;
  }

  /** The first row's keys name the columns. */
  static ofRows(source: string, rows: readonly Row[]): Frame {
    const names = Object.keys(rows[0] ?? {});
    return new Frame(source, names, rows.length, (row, column) => rows[row]?.[item(names, column)]);
  }

  cell(row: number, column: number): string {
    return asText(this.#scalar(row, column));
  }

  override shown(row: number, column: number): string {
    return asText(this.#fetch(row, column));
  }

  protected parse(column: number): Float64Array {
    return new Float64Array(this.length).map((_, row) => {
      const cell = this.#scalar(row, column);
      if (typeof cell !== "string") return Number(cell ?? Number.NaN);
      const value = cell.includes(",") && isUnclear(cell) ? undefined : parse(cell);
      if (value === undefined) throw this.error(row, column, `${quoted(asText(cell))} is not a number`);
      return value;
    });
  }

  #scalar(row: number, column: number): Cell {
    const cell: unknown = this.#fetch(row, column);
    if (cell instanceof Object) {
      throw new Declined(this.error(row, column, "a cell must be one number, truth value or text").message);
    }
    return cell as Cell;
  }
}
