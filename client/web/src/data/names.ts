/** Comparing and quoting the names of columns and classes, however they are spelled. */

/** Python's white space, which differs from JavaScript's in six characters. */
export const BLANK = String.raw`[\p{White_Space}\x1c-\x1f]`;
const IS_BLANK = new RegExp(BLANK, "u");
const BLANKS = new RegExp(`${BLANK}+`, "gu");
const INVISIBLE = /[\u200b-\u200f\u2060\ufeff\u00ad]/g;

/** Text without the white space around it. */
export function strip(text: string): string {
  const isBlank = (at: number): boolean => {
    const code = text.charCodeAt(at);
    return (code <= 32 || code > 127) && IS_BLANK.test(text.charAt(at));
  };
  let [start, end] = [0, text.length];
  while (start < end && isBlank(start)) start++;
  while (start < end && isBlank(end - 1)) end--;
  return text.slice(start, end);
}

/** Text without invisible differences: Unicode forms, zero-width characters and extra spaces. */
export function tidy(text: string): string {
  return text.normalize("NFC").replace(INVISIBLE, "").replace(BLANKS, " ").trim();
}

/** A name's key for comparisons that ignore spacing and letter case. */
export function normalise(name: string): string {
  // JavaScript has no case folding. A trip through upper case is the same, but for the dotless ı and the final ς.
  return tidy(name.normalize("NFKC"))
    .replace(/[^ı]+/g, (part) => part.toLowerCase().toUpperCase().toLowerCase())
    .replaceAll("ς", "σ");
}

/** A name's key for comparisons that also ignore spaces, hyphens and underscores. */
export function loosen(name: string): string {
  return normalise(name).replace(/[ _-]/g, "");
}

/** A cell for a message, shortened and on one line. */
export function quoted(cell: string): string {
  return JSON.stringify(cell.length <= 40 ? cell : `${cell.slice(0, 40)}...`);
}

/** Names for a message, cut short when there are many. */
export function listing(names: readonly unknown[], most = 16): string {
  const more = names.length > most ? ` and ${names.length - most} more` : "";
  return names.length ? names.slice(0, most).join(", ") + more : "none";
}

/** A count for a message, such as 12,345. */
export function counted(count: number): string {
  return count.toLocaleString("en");
}
