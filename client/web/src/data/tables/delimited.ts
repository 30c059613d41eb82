/** Reads text that is separated by commas, semicolons, tabs, bars or spaces, as spreadsheets and scripts save it. */

import { InputError } from "../../core/errors.ts";
import { counted, quoted, strip } from "../names.ts";
import { item } from "../sequences.ts";
import { FormatError, type TextFormat } from "../settings/format.ts";
import { SEPARATORS, sample, sniff } from "./dialect.ts";
import type { TextFile } from "./file.ts";
import { extent, findHeader, type Header } from "./header.ts";
import { Malformed, plainRecords, type Records, records, SPACE } from "./records.ts";
import { type Body, TextTable } from "./text.ts";

const MAX_COLUMNS = 200_000;
const MAX_LINE = 2 ** 22;
const SAMPLE_LINES = 100;
const SAMPLE_SIZE = 2 ** 21;
const TOTAL = /^((grand )?totals?|sum|summe|gesamt):?$/i;

/** Reads a text table. Whatever `stated` leaves unset is detected from the file. */
export function readDelimited({ source, encoding, content }: TextFile, stated: TextFormat): TextTable {
  const text = content.replace(/\r\n?/g, "\n");
  const start = firstLines(source, text);
  const given = stated.separator === "tab" ? "\t" : stated.separator === "space" ? SPACE : stated.separator;
  const separator = given ?? sniff(start);
  const rows = sample(start, separator);
  // Where the very first row is malformed, reading it as a body says why.
  if (!rows.some(extent)) readBody(source, start, separator, { names: [], above: Infinity }, records);
  const header = findHeader(source, rows, stated);
  if (header.names.length > MAX_COLUMNS) throw tooWide(source);

  let body: Body;
  try {
    // TSV has no quoting, unless a cell holds a tab or a line break.
    body = readBody(source, text, separator, header, separator === "\t" ? plainRecords : records);
  } catch (error) {
    if (separator !== "\t" || !(error instanceof FormatError)) throw error;
    body = readBody(source, text, separator, header, records);
  }
  refuseTotal(source, body);
  const heading = header.row ? `its header in row ${header.row}` : "no header";
  const form = `text in ${encoding}, separated by ${SEPARATORS.get(separator) ?? "spaces"}, with ${heading}`;
  return new TextTable(source, form, header, body, stated.decimal);
}

/** The lines from which the format is detected. Every line is held to the limits first. */
function firstLines(source: string, text: string): string {
  let [lines, sampled] = [0, 0];
  for (let from = 0; from < text.length; lines++) {
    const to = text.indexOf("\n", from) + 1 || text.length;
    if (to - from > MAX_LINE) {
      throw new InputError(`${source}: a line is longer than the limit of ${counted(MAX_LINE)} characters`);
    }
    if (lines < SAMPLE_LINES && sampled < SAMPLE_SIZE) {
      const line = text.slice(from, to);
      if ([...SEPARATORS.keys()].some((mark) => line.split(mark).length > MAX_COLUMNS)) throw tooWide(source);
      sampled = to;
    }
    from = to;
  }
  return text.slice(0, sampled);
}

function tooWide(source: string): InputError {
  return new InputError(`${source}: a line has more than the limit of ${counted(MAX_COLUMNS)} columns`);
}

/** The rows below the header, without the blank ones. */
function readBody(source: string, text: string, separator: string, header: Header, parse: Records): Body {
  const columns = header.names.map((): string[] => []);
  const [width, rowNumbers] = [columns.length, [] as number[]];
  let number = 0;
  const take = (row: string[]): void => {
    const used = extent(row);
    if (++number <= header.above || !used) return;
    if (used > width || row.length < width) {
      const cells = Math.max(used, Math.min(row.length, width));
      throw new FormatError(
        `${source}: row ${number} has ${cells} cell${cells > 1 ? "s" : ""}, ` +
          `but ${header.row ? `the header in row ${header.row}` : "the table"} has ${width}` +
          (cells > width ? `; put quotes around a cell that holds ${quoted(separator)}` : "") +
          (row[0]?.startsWith("```") ? "; remove the code fence" : ""),
      );
    }
    for (let at = 0; at < width; at++) item(columns, at).push(item(row, at));
    rowNumbers.push(number);
  };
  try {
    parse(text, separator, take);
  } catch (error) {
    throw error instanceof Malformed
      ? new InputError(`${source}: row ${number + 1}: ${error.message}`)
      : error;
  }
  return { columns, rowNumbers };
}

/** Refuses a spreadsheet's last row of sums, whose numbers would otherwise pass for data. */
function refuseTotal(source: string, { columns: [first = []], rowNumbers }: Body): void {
  const last = strip(first.at(-1) ?? "");
  if (TOTAL.test(last) && first.findIndex((cell) => cell.includes(last)) === first.length - 1) {
    throw new InputError(
      `${source}: row ${rowNumbers.at(-1)} looks like a total, and not like an example; remove it`,
    );
  }
}
