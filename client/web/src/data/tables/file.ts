/** Opens a file as text, and declines by name the formats that only a Python device reads. */

import { getBOMEncoding, normalizeEncoding, TextDecoder } from "@exodus/bytes/encoding-browser.js";
import { Declined, InputError } from "../../core/errors.ts";
import { FormatError } from "../settings/format.ts";

/** A text table, such as a CSV file. A `File`'s name appears in messages. */
export type TableFile = Blob | Uint8Array | ArrayBuffer;

export interface TextFile {
  readonly source: string;
  readonly encoding: string;
  readonly content: string;
}

/** As text and cells, a file takes some twenty times its size, and a tab has little memory. */
export const MAX_BYTES = 64 * 2 ** 20;
export const PICTURE = /\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pgb]m|hei[cf]|dcm)$/i;

/** Other formats, each with the ends of its files' names, and their first bytes in hexadecimal. */
const OTHER_FORMATS: readonly [what: string, name: RegExp, start?: RegExp][] = [
  ["NumPy arrays", /\.np[yz]$/i, /^934e554d5059/],
  ["a workbook or a ZIP archive", /\.zip$/i, /^(504b0304|d0cf11e0)/],
  ["a gzip file", /\.tgz$/i, /^1f8b/],
  ["Parquet", /\.(parquet|pq)$/i, /^5041523115/],
  ["JSON", /\.(jsonl?|ndjson)$/i],
  ["a picture", PICTURE, /^(89504e47|ffd8ff)/],
  ["a file of this type", /\.(xml|h5|hdf5|mat|feather|arrow|tfrecord|pkl|pickle|pth?|pdf)$/i],
];

/** The web's names for those of Python's codecs that it calls something else. */
const CODECS: Readonly<Record<string, string>> = {
  "utf-8-sig": "utf-8",
  "utf-16-le": "utf-16le",
  "utf-16-be": "utf-16be",
  "latin-1": "latin1",
  "mac-roman": "macintosh",
  cp932: "shift_jis",
  cp936: "gbk",
  cp949: "euc-kr",
  cp950: "big5",
};

/** A file's text. As on the web, a byte order mark names the encoding, or else the one stated holds. */
export async function openText(file: TableFile, stated = "utf-8"): Promise<TextFile> {
  const source = file instanceof File ? file.name : "the file";
  if ((file instanceof Blob ? file.size : file.byteLength) > MAX_BYTES) {
    throw new Declined(`${source}: it is over the limit of ${MAX_BYTES / 2 ** 20} MiB; use a Python device`);
  }
  const bytes = await bytesOf(file, source);
  const start = Array.from(bytes.subarray(0, 8), (byte) => byte.toString(16).padStart(2, "0")).join("");
  const [what] = OTHER_FORMATS.find(([, name, first]) => name.test(source) || first?.test(start)) ?? [];
  if (what) throw new Declined(`${source}: this client cannot read ${what}; save the table as CSV`);

  const label = stated.toLowerCase().replaceAll("_", "-");
  const encoding = getBOMEncoding(bytes) ?? normalizeEncoding(CODECS[label] ?? label);
  if (!encoding)
    throw new Declined(`${source}: this client cannot read the encoding ${stated}; save it in UTF-8`);
  let content: string;
  try {
    content = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new FormatError(
      `${source}: this is not text in ${encoding}; save it as CSV in UTF-8, or state its encoding, ` +
        "which for Excel in western Europe and the Americas is windows-1252",
    );
  }
  if (content.includes("\0")) {
    throw new FormatError(
      `${source}: this is binary data, or text that is not in ${encoding}; save it as CSV in UTF-8`,
    );
  }
  const endsAsInDos = content.endsWith("\x1a");
  return { source, encoding, content: endsAsInDos ? content.slice(0, -1) : content };
}

async function bytesOf(file: TableFile, source: string): Promise<Uint8Array> {
  if (file instanceof Uint8Array) return file;
  try {
    return new Uint8Array(file instanceof Blob ? await file.arrayBuffer() : file);
  } catch {
    throw new InputError(
      `${source}: it cannot be opened, perhaps because it has changed since it was chosen`,
    );
  }
}
