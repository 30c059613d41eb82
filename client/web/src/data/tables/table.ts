/** A table with named columns, whichever form it came in. */

import { InputError } from "../../core/errors.ts";
import { listing, loosen, normalise, quoted, tidy } from "../names.ts";
import { item } from "../sequences.ts";

const PANDAS_INDEX = /^(Unnamed: \d+(\.\d+)?|__index_level_\d+__)$/;
const SPELLINGS = [tidy, normalise, loosen]; // the closest match wins

/** Columns are found by name, in any spacing or letter case, and then go by position. Rows count from 0. */
export abstract class Table {
  /** What messages call it. */
  readonly source: string;
  /** How it was stored, in words. */
  readonly form: string;
  /** The columns' names as they are written. An unnamed column's is empty. */
  readonly headings: readonly string[];
  readonly length: number;
  readonly #positions = new Map<string, number[]>();

  constructor(source: string, form: string, header: readonly string[], length: number) {
    this.source = source;
    this.form = form;
    this.length = length;
    this.headings = header.map((heading) => tidy(heading).replace(PANDAS_INDEX, ""));
    for (const [at, heading] of this.headings.entries()) {
      for (const key of heading ? keysOf(heading) : []) {
        const earlier = this.#positions.get(key) ?? [];
        this.#positions.set(key, [...earlier.slice(0, 1), at]); // two are enough to tell of a clash
      }
    }
  }

  /** A cell's text, without spaces around it. */
  abstract cell(row: number, column: number): string;

  /** A cell as a person is shown it, even in a column that could not be read. */
  shown(row: number, column: number): string {
    return this.cell(row, column);
  }

  /** A column's numbers, with NaN for a missing one. Anything else throws. */
  protected abstract parse(column: number): Float64Array;

  /** A row's number in messages, which for a file is the one that a spreadsheet shows. */
  protected rowNumber(row: number): number {
    return row;
  }

  /** What to tell someone who asked for a column that is not there. */
  protected hint(): string {
    return `it has ${listing(this.headings.filter(Boolean))}`;
  }

  /** The positions of the columns that a name could mean. */
  matches(name: string): readonly number[] {
    const found = keysOf(name).map((key) => this.#positions.get(key));
    return found.find(Boolean) ?? [];
  }

  /** Throws unless all of these columns are there. */
  require(names: readonly string[]): void {
    const absent = [...new Set(names)].filter((name) => !this.matches(name).length);
    if (absent.length)
      throw new InputError(`${this.source}: no column named ${listing(absent)}; ${this.hint()}`);
  }

  position(name: string): number {
    this.require([name]);
    const matches = this.matches(name);
    if (matches.length > 1) {
      const numbers = matches.map((at) => at + 1).join(" and ");
      throw new InputError(`${this.source}: columns ${numbers} are both named ${name}; rename one`);
    }
    return item(matches, 0);
  }

  text(column: number): string[] {
    return Array.from({ length: this.length }, (_, row) => this.cell(row, column));
  }

  /** A column as finite numbers. An empty cell, infinity or a mark such as NA is NaN, if that is allowed. */
  numbers(column: number, allowEmpty = false): Float64Array {
    return this.parse(column).map((value, row) => {
      if (Number.isFinite(value)) return value;
      if (allowEmpty) return Number.NaN;
      const cell = this.cell(row, column);
      throw this.error(row, column, cell ? `${quoted(cell)} is not a number` : "the cell is empty");
    });
  }

  /** An error that names a cell by its file, row and column. */
  error(row: number, column: number, cause: string): InputError {
    return new InputError(
      `${this.source}: row ${this.rowNumber(row)}, column ${this.headings[column]}: ${cause}`,
    );
  }
}

function keysOf(name: string): string[] {
  return SPELLINGS.map((spell, level) => `${level}${spell(name)}`);
}
