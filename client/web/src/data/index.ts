/**
 * A device's own data, converted to what the server's model and schema expect, as a Python device converts it.
 * All that is given and returned can be sent to a Worker. Bad data throws InputError, and what needs Python Declined.
 */

export { type Answer, interpret } from "./answers.ts";
export type { Arrays } from "./arrays.ts";
export { readQuery } from "./queries.ts";
export type { NumberArray } from "./schema/conform.ts";
export type { Cell } from "./schema/labels.ts";
export { preprocess } from "./schema/preprocessing.ts";
export { asSums, boundedSums, type Fraction, forSite, type Moments, measure } from "./schema/statistics.ts";
export { decodeFormat, type TextFormat } from "./settings/format.ts";
export { awaitsStatistics, decodeSchema, type Label, readsAlike, type Schema } from "./settings/schema.ts";
export { type RawData, readData, type Source } from "./sources.ts";
export type { Summary } from "./summary.ts";
export type { TableFile } from "./tables/file.ts";
export type { Row } from "./tables/frame.ts";
