/** `Job`: what a server says of a run, before a device reads any data for it. */

import * as v from "valibot";
import { InputError } from "../core/errors.ts";

/** A run's terms, as its server states them. */
export interface Job {
  readonly id: string;
  readonly name: string;
  readonly kind: "train" | "evaluate";
  readonly rounds: number | null;
  readonly strategy: string;
  /** How many values an update has. */
  readonly parameters: number | null;
  /** Those of a table that it reads. */
  readonly columns: readonly string[];
  readonly secure_aggregation: boolean;
  /** What all the rounds will spend at `delta`, or null without differential privacy. */
  readonly epsilon: number | null;
  readonly delta: number | null;
  /** Whether each device adds all the noise that protects it. */
  readonly local_noise: boolean;
  /** What ε protects: "client" or "example". */
  readonly unit: string;
  readonly noise: string;
  readonly max_participations: number | null;
  readonly min_separation: number;
}

const OptionalNumber = v.nullish(v.number(), null);
const Keys = v.object({
  id: v.optional(v.string(), ""),
  name: v.optional(v.string(), ""),
  kind: v.optional(v.picklist(["train", "evaluate"]), "train"),
  rounds: OptionalNumber,
  strategy: v.optional(v.string(), ""),
  parameters: OptionalNumber,
  columns: v.optional(v.array(v.string()), []),
  secure_aggregation: v.optional(v.boolean(), false),
  epsilon: OptionalNumber,
  delta: OptionalNumber,
  local_noise: v.optional(v.boolean(), false),
  unit: v.optional(v.string(), "client"),
  noise: v.optional(v.string(), "independent"),
  max_participations: OptionalNumber,
  min_separation: v.optional(v.number(), 1),
});

export function decodeJob(json: string): Job {
  const result = v.safeParse(v.pipe(v.string(), v.parseJson(), Keys), json || "{}");
  if (result.success) return result.output;
  throw new InputError(`the server has a job that this fedort cannot read (${result.issues[0].message})`);
}
