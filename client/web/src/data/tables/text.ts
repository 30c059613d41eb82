/** A table whose cells are text, as in a CSV file. */

import { quoted, strip } from "../names.ts";
import { isNumber, isUnclear, MARKS, type Mark, parse, proves } from "../numerals.ts";
import { item } from "../sequences.ts";
import type { Cells, Header } from "./header.ts";
import { Table } from "./table.ts";

/** The cells below a header, by column, and each row's number as a spreadsheet shows it. */
export interface Body {
  readonly columns: readonly Cells[];
  readonly rowNumbers: readonly number[];
}

export class TextTable extends Table {
  readonly #body: Body;
  readonly #isNumbered: boolean;
  readonly #statedMark: Mark | undefined;
  #provenMarks: Mark[] | undefined;

  constructor(source: string, form: string, header: Header, body: Body, statedMark?: Mark) {
    super(source, form, header.names.map(unescaped), body.rowNumbers.length);
    this.#body = body;
    this.#isNumbered = header.isNumbered ?? false;
    this.#statedMark = statedMark;
  }

  cell(row: number, column: number): string {
    return unescaped(item(item(this.#body.columns, column), row));
  }

  protected parse(column: number): Float64Array {
    const cells = item(this.#body.columns, column);
    const mark = this.#statedMark ?? this.#decimalMark(column);
    return new Float64Array(this.length).map((_, row) => {
      const cell = item(cells, row);
      const value = parse(cell, mark);
      if (value !== undefined) return value;
      const cause = isNumber(cell) ? `is among numbers whose decimal mark is "${mark}"` : "is not a number";
      throw this.error(row, column, `${quoted(strip(cell))} ${cause}`);
    });
  }

  protected override rowNumber(row: number): number {
    return item(this.#body.rowNumbers, row);
  }

  protected override hint(): string {
    const { headings } = this;
    if (this.#isNumbered) return `it has no header, so its columns are 1 to ${headings.length}`;
    if (headings.length > 1) return super.hint();
    return `the only column is ${quoted(headings[0] ?? "")}; separate columns with commas, semicolons or tabs`;
  }

  /** The mark that the column's cells prove, or else the other columns' mark. */
  #decimalMark(column: number): Mark {
    const cells = item(this.#body.columns, column);
    if (!cells.some((cell) => /[.,]/.test(cell))) return ".";
    const isProven = (mark: Mark, some: Cells): boolean => some.some((cell) => proves(cell, mark));
    const own = MARKS.find((mark) => isProven(mark, cells));
    if (own) return own;
    this.#provenMarks ??= MARKS.filter((mark) => this.#body.columns.some((other) => isProven(mark, other)));
    const marks = this.#provenMarks;
    if (marks.length === 1) return item(marks, 0);
    const row = cells.findIndex((cell) => isUnclear(cell) && (marks.length || cell.includes(",")));
    if (row < 0) return ".";
    const doubt = "could hold a decimal mark or a thousands separator, and the file does not show which";
    throw this.error(row, column, `${quoted(this.cell(row, column))} ${doubt}; state the decimal mark`);
  }
}

/** A cell without the apostrophe that keeps a spreadsheet from running it as a formula. */
function unescaped(text: string): string {
  const cell = strip(text);
  const isEscaped = /^'+[-=+@]/.test(cell) && !/^'[^']*'$/.test(cell); // ARFF and SQL quote text like this
  return isEscaped ? cell.slice(1) : cell;
}
