/** Parses numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5. */

import { strip } from "./names.ts";

export type Mark = "." | ",";
export const MARKS: readonly Mark[] = [".", ","];

const MISSING = new Set([
  "",
  ..."na n/a #n/a #na <na> nan -nan null none ? \\n".split(" "),
  ...["", "+", "-"].flatMap((sign) => ["inf", "infinity", "∞"].map((word) => sign + word)),
  // A spreadsheet's error values, in English and as German and French Excel write them.
  ..."#div/0! #value! #ref! #name? #num! #null! #spill! #calc! #error!".split(" "),
  ..."#nv #wert! #bezug! #zahl! #valeur!".split(" "),
]);
const TRUTH = ["false", "true"];
const GAPS = " '\u2019\u00a0\u202f\u2009"; // other thousands separators
const FULL_WIDTH = /[\uff0b-\uff0e]/g; // + , - and . as East Asian keyboards type them
const DIGIT = /\p{Nd}/u;
const UNCLEAR = /^[-+\u2212]?[1-9]\p{Nd}{0,2}[.,]\p{Nd}{3}$/u;
const GRAMMARS = { ".": grammar(".", ","), ",": grammar(",", ".") };

function grammar(mark: Mark, other: Mark) {
  const [digit, grouping] = [DIGIT.source, `[${other}${GAPS}]`];
  const whole = `(?:${digit}+|[1-9]${digit}{0,2}(?:${grouping}${digit}{3})+)`;
  const mantissa = `(?:${whole}(?:[${mark}]${digit}*)?|[${mark}]${digit}+)`;
  return {
    plain: new RegExp(`^-?\\d+(?:[${mark}]\\d+)?$`),
    number: new RegExp(`^[-+\u2212]?${mantissa}(?:[eE][-+]?${digit}+)?$`, "u"),
    grouping: new RegExp(grouping, "g"),
  };
}

/** A cell's value with this decimal mark: NaN if it is missing, and undefined if it is no number. */
export function parse(cell: string, mark: Mark = "."): number | undefined {
  const { plain, number, grouping } = GRAMMARS[mark];
  if (plain.test(cell)) return Number(mark === "." ? cell : cell.replace(mark, "."));
  const text = strip(cell).replace(FULL_WIDTH, (sign) => sign.normalize("NFKC"));
  if (number.test(text)) {
    const bare = text.replace(grouping, "").replace(mark, ".").replace("\u2212", "-");
    return Number(bare.replace(/\P{ASCII}/gu, (digit) => String(digitValue(digit))));
  }
  if (isMissing(text)) return Number.NaN;
  const truth = TRUTH.indexOf(text.toLowerCase());
  return truth < 0 ? undefined : truth;
}

/** A digit of any script. Unicode keeps each script's ten together, from zero up. */
function digitValue(digit: string): number {
  const code = digit.codePointAt(0) ?? 0;
  let zero = code;
  while (DIGIT.test(String.fromCodePoint(zero - 1))) zero--;
  return (code - zero) % 10;
}

/** Whether a cell is empty, or a mark such as NA. */
export function isMissing(cell: string): boolean {
  return MISSING.has(cell.toLowerCase());
}

/** Whether a cell is a number with either decimal mark. */
export function isNumber(cell: string): boolean {
  return MARKS.some((mark) => GRAMMARS[mark].number.test(strip(cell)));
}

/** Whether a cell is like 1,234, where the comma could be a decimal mark or a thousands separator. */
export function isUnclear(cell: string): boolean {
  return UNCLEAR.test(strip(cell));
}

/** Whether a cell makes sense only with this decimal mark. */
export function proves(cell: string, mark: Mark): boolean {
  return /[.,]/.test(cell) && GRAMMARS[mark].number.test(strip(cell)) && !isUnclear(cell);
}

/** The finite number that a label spells, if any. */
export function numberOf(label: string): number | undefined {
  return MARKS.map((mark) => parse(label, mark)).find(Number.isFinite);
}
