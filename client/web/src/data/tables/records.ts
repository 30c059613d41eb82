/** Splits text into rows of cells, as Python's csv module does. Lines end in a line feed. */

import Papa from "papaparse";
import { strip } from "../names.ts";

/** Any run of spaces and tabs, as a separator. */
export const SPACE = " ";
const MAX_CELL = 2 ** 17;
const QUOTED = '"[^"]*(?:""[^"]*)*"';
const ENCLOSED = new RegExp(`^ *(${QUOTED}) *$`);

/** The text is not well-formed CSV. */
export class Malformed extends Error {}

export type Records = (text: string, separator: string, take: (row: string[]) => void) => void;

/** Parses CSV. This is strict, or a quote left open would silently swallow later rows. */
export const records: Records = (text, separator, take) => {
  Papa.parse<string[]>(unpadded(text, separator).replace(/\n$/, ""), {
    delimiter: separator,
    newline: "\n",
    fastMode: false, // which would split all the lines at once
    step: ({ data, errors }) => {
      if (errors.length) throw new Malformed("a quote is left open, or text follows a closing quote");
      // Python strips each line of a spaced table, and with that the line breaks inside quotes.
      take(checked(separator === SPACE ? data.map((cell) => cell.replaceAll("\n", "")) : data));
    },
  });
};

/** Parses lines that are each a row, as in TSV. A quote is text, unless a pair encloses a whole cell. */
export const plainRecords: Records = (text, separator, take) => {
  const unquoted = (cell: string): string =>
    ENCLOSED.exec(cell)?.[1]?.slice(1, -1).replaceAll('""', '"') ?? cell;
  for (const [line] of text.matchAll(/[^\n]*\n|[^\n]+/g)) {
    take(checked(line.replace("\n", "").split(separator)).map(unquoted));
  }
};

/** The text without spaces outside its cells' quotes. Papa Parse would take the quotes after them for text. */
function unpadded(text: string, separator: string): string {
  if (separator === SPACE) return text.replace(/[^\n]+/g, (line) => strip(line).replace(/[ \t]+/g, " "));
  if (!/" | "/.test(text)) return text;
  return text
    .replace(new RegExp(`" +(?=[${separator}\n]|$)`, "g"), '"')
    .replace(new RegExp(`(^|[${separator}\n]) *(${QUOTED})`, "g"), "$1$2");
}

function checked(row: string[]): string[] {
  if (row.some((cell) => cell.length > MAX_CELL)) {
    throw new Malformed(
      `a quote is left open, or a cell is over ${MAX_CELL.toLocaleString("en")} characters long`,
    );
  }
  return row.length === 1 && !row[0] ? [] : row;
}
