/** The keys that say how a text table was saved. */

import * as v from "valibot";
import { InputError } from "../../core/errors.ts";
import { Count, decode, listOf } from "./decode.ts";

// Unlike the schema's, other keys are passed over, as Python does. They are for formats that are declined anyway.
const Keys = v.partial(
  v.object({
    encoding: v.string(),
    separator: v.picklist([",", ";", "|", "\t", " ", "tab", "space"]),
    decimal: v.picklist([".", ","]),
    header: v.union([v.boolean(), Count]), // whether there is one, or its row
    columns: listOf(v.string()),
  }),
);

/** How a text table was saved. What is left unset is detected, except that the encoding is then Unicode. */
export type TextFormat = Readonly<v.InferOutput<typeof Keys>>;

/** A file cannot be read as it was taken to be saved. Stating its format may mend that. */
export class FormatError extends InputError {}

/** Decodes `format_json`. A device's own keys come first: `{ ...stated, ...own }`. */
export function decodeFormat(json: string | Uint8Array): TextFormat {
  return decode(Keys, json, "a text format");
}
