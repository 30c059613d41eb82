/** The statistics of an evaluation that add up over batches and sites. A site sends these, and no prediction. */

export type { TargetScale } from "./predictions.ts";
export { type Formula, Tally } from "./tally.ts";
