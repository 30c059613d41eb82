/**
 * Detects a text table's separator, by the rules of a Python device. Papa Parse's own guess takes decimal commas
 * for separators, and is misled by a title.
 */

import { strip } from "../names.ts";
import { isNumber } from "../numerals.ts";
import { countWhere } from "../sequences.ts";
import { type Cells, extent, firstSpanning } from "./header.ts";
import { Malformed, plainRecords, type Records, records, SPACE } from "./records.ts";

/** Each separator's name. A tie goes to the earlier, since commas also appear inside numbers and text. */
export const SEPARATORS = new Map([
  ["\t", "tabs"],
  [";", "semicolons"],
  ["|", "bars"],
  [",", "commas"],
]);

/** The separator that a file's first lines show. */
export function sniff(start: string): string {
  const hint = /^"?sep=([\t;|,])"?[^\S\n]*(\n|$)/i.exec(start)?.[1]; // as Excel reads it
  if (hint) return hint;
  const { separator, rows } = [...SEPARATORS.keys()]
    .map((separator) => ({ separator, rows: sample(start, separator) }))
    .reduce((best, other) => (fit(other.rows) > fit(best.rows) ? other : best));
  return isSpaced(sample(start, SPACE), rows, separator) ? SPACE : separator;
}

/** The rows of a file's first lines, as far as they are well-formed. Reading it all reports the rest. */
export function sample(start: string, separator: string): Cells[] {
  const attempt = (parse: Records): [Cells[], isWhole: boolean] => {
    const rows: Cells[] = [];
    try {
      parse(start, separator, (row) => rows.push(row.length < 3 && row[0] === "sep=" ? [] : row));
      return [rows, true];
    } catch (error) {
      if (error instanceof Malformed) return [rows, false];
      throw error;
    }
  };
  const [rows, isWhole] = attempt(records);
  return isWhole || separator !== "\t" ? rows : attempt(plainRecords)[0];
}

/** Scores a separator: first by whether it gives a header of words, then by how many rows have its width. */
function fit(rows: readonly Cells[]): number {
  const score = (isLikely: boolean, count: number): number => Number(isLikely) * 2 ** 32 + count;
  const header = rows[firstSpanning(rows)] ?? [];
  if (header.length < 2) {
    // This is right only for one column of numbers, whose commas are then decimal marks.
    const [first = "", ...cells] = rows.filter(extent).map((row) => row.join(""));
    const isOne = !/[\t;|,]/.test(first) && cells.every(isNumber);
    return score(isOne, isOne ? cells.length + 1 : 0);
  }
  const isWorded = header.some((cell) => strip(cell) && !isNumber(cell));
  const isWhole = !header.some((cell) => /[\t;]/.test(cell));
  // Without a header, decimal commas split a row into other pieces than numbers.
  const [split, width] = [rows.filter((row) => extent(row) > 1), extent(header)];
  const fits = countWhere(split, (row) => extent(row) <= width && width <= row.length);
  return score(isWhole && (isWorded || fits === split.length), fits);
}

/** Whether spaces give a regular table with numbers, which the best other separator does not. */
function isSpaced(spaced: readonly Cells[], otherwise: readonly Cells[], separator: string): boolean {
  const [header = [], ...rows] = spaced.slice(firstSpanning(spaced)).filter((row) => row.length);
  const width = rows[0]?.length ?? 0;
  if (width < 2 || !rows.every((row) => row.length === width && row.some(isNumber))) return false;
  const others = otherwise.filter(extent).slice(-rows.length - 1);
  const widths = new Set(others.map((row) => row.length));
  if (widths.size === 1 && widths.has(1)) return header.length >= width || header.some(isNumber);
  const hasRuns = widths.size > 1 && header.length === width;
  const isAligned = others.every(([cell = ""]) => {
    const parts = strip(cell).split(/\s+/);
    return parts.length > 2 && isNumber(parts[0] ?? "");
  });
  return separator === "\t" && (hasRuns || isAligned);
}
