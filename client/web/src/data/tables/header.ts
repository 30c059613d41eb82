/** Finds a table's header among its first rows, or that it has none. */

import { InputError } from "../../core/errors.ts";
import { loosen, strip } from "../names.ts";
import { isMissing, isNumber, numberOf } from "../numerals.ts";
import { countWhere, greatest, item, range } from "../sequences.ts";
import { FormatError, type TextFormat } from "../settings/format.ts";

export type Cells = readonly string[];

/** A table's column names, and where its examples begin. */
export interface Header {
  readonly names: Cells;
  /** How many rows come before the examples. */
  readonly above: number;
  /** The header's number, if the file has one. */
  readonly row?: number;
  /** Whether the names are only the columns' places. */
  readonly isNumbered?: boolean;
}

const USUAL_TARGETS = ["target", "label", "labels", "class", "y"];
const RISING = 8; // numbers in rising order, from which a row is unlikely to be an example

/** How many cells a row has, without the empty ones at its end. */
export function extent(row: Cells): number {
  return row.findLastIndex((cell) => strip(cell)) + 1;
}

/** From a table's first rows, its header: as stated, and otherwise as they show it. */
export function findHeader(source: string, rows: readonly Cells[], { header, columns }: TextFormat): Header {
  let at = typeof header === "number" ? header - 1 : firstSpanning(rows);
  if (!rows.some(extent)) throw new InputError(`${source}: the file is empty`);
  const first = rows[at] ?? [];
  if (!extent(first)) throw new FormatError(`${source}: row ${header} is empty, so it is not the header`);
  const checkCount = (least: number, most: number): void => {
    if (columns && (columns.length < least || columns.length > most)) {
      throw new FormatError(`${source}: it has ${least} columns, and the run names ${columns.length}`);
    }
  };

  // numpy.savetxt writes its header as a comment.
  const names = [item(first, 0).replace(/^# /, ""), ...first.slice(1, extent(first))];
  const own = new Set(names.map(loosen));
  if (columns && 2 * countWhere(new Set(columns.map(loosen)), (name) => own.has(name)) > columns.length) {
    return { names, above: at + 1, row: at + 1 }; // one site's file may have the header that the others lack
  }
  if (header ?? (!columns && !isExample(first, rows.slice(at + 1)))) {
    checkCount(names.length, names.length);
    return { names: columns ?? names, above: at + 1, row: at + 1 };
  }

  // A first example whose last cells are empty is narrower than the rest, as a title would be.
  const belongs = (row: Cells): boolean => {
    const count = filled(item(rows, at));
    return (2 * filled(row) >= count && count > 2) || row.some(isNumber);
  };
  while (rows.slice(0, at).some(belongs)) at--;
  const width = greatest(rows.slice(at).map(extent));
  checkCount(width, greatest(rows.slice(at).map((row) => row.length)));
  return { names: columns ?? range(width).map((place) => `${place + 1}`), above: at, isNumbered: !columns };
}

/** The index of the first row that spans the table. Titles and notes are narrower. */
export function firstSpanning(rows: readonly Cells[]): number {
  const extents = rows.map(extent);
  const used = range(rows.length).filter((at) => extents[at]);
  const hasNumber = (at: number | undefined): boolean => rows[at ?? -1]?.some(isNumber) ?? false;
  const later = used.slice(used.length >> 1).map((at) => item(extents, at));
  const often = (size: number): number => countWhere(later, (other) => other === size);
  const [width = 0] = later.toSorted((one, other) => often(other) - often(one) || other - one);
  const [first = used[0] ?? 0, second] = used.filter(
    (at) => item(extents, at) >= width && 2 * filled(item(rows, at)) >= width,
  );
  if (hasNumber(first)) {
    // The rows may be wider than their header. Choosing it all the same gives the clearer message.
    return first - Number(filled(rows[first - 1] ?? []) > 1 && !hasNumber(first - 1));
  }
  // A title with separators in it stands apart, and has words where the rows have numbers.
  const isTitle = second !== undefined && second > first + 1 && !hasNumber(second) && hasNumber(used.at(-1));
  return isTitle ? second : first;
}

/** Whether a row is like those below it: with numbers where they have numbers, or words that recur. */
function isExample(row: Cells, below: readonly Cells[]): boolean {
  const cells = row.slice(0, extent(row)).map(strip);
  let alike = 0;
  for (const [at, cell] of cells.entries()) {
    const column = below.flatMap((other) => other.slice(at, at + 1)).map(strip);
    const present = column.filter((other) => !isMissing(other));
    if (isNumber(cell) || isMissing(cell)) {
      if (cell && (column.includes(cell) || present.some(isNumber) || !below.length)) alike++;
    } else if (column.includes(cell)) {
      alike++;
    } else if ((present.length && present.every(isNumber)) || USUAL_TARGETS.includes(cell.toLowerCase())) {
      return false;
    }
  }
  return 2 * alike >= filled(cells) + Number(!cells.some(isNumber)) && !countsUp(cells);
}

/** Whether a row's numbers name columns, as pandas' 0, 1, 2 do, or years, or wavelengths. */
function countsUp(cells: Cells): boolean {
  const numbers = cells.filter(isNumber).flatMap((cell) => numberOf(cell) ?? []);
  const steps = [...new Set(numbers.slice(1).map((later, at) => later - item(numbers, at)))];
  if (numbers.length < 2 || steps.some((step) => step <= 0)) return false;
  const isEven = steps.length === 1;
  const startsCount = cells[0] === "" || cells[0] === "0" || (numbers.length > 2 && item(numbers, 0) > 1000);
  return (isEven && steps[0] === 1 && startsCount) || numbers.length >= (isEven ? 4 : RISING);
}

function filled(row: Cells): number {
  return countWhere(row, (cell) => strip(cell) !== "");
}
