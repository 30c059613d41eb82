/** Decodes the JSON in which a server sends settings. */

import * as v from "valibot";
import { Declined } from "../../core/errors.ts";

export const Count = v.pipe(v.number(), v.safeInteger(), v.minValue(1));

export function listOf<T extends v.GenericSchema>(entry: T) {
  return v.pipe(v.array(entry), v.nonEmpty(), v.readonly());
}

/** Settings of this shape, from JSON that may be empty. `what` names them in a refusal. */
export function decode<T extends v.GenericSchema>(shape: T, json: string | Uint8Array, what: string) {
  const text = typeof json === "string" ? json : new TextDecoder().decode(json);
  // A null is a key that is unset.
  const parsed = v.parseJson({ reviver: (_, value: unknown) => value ?? undefined });
  const result = v.safeParse(v.pipe(v.string(), parsed, shape), text || "{}");
  if (result.success) return result.output;
  const [issue] = result.issues;
  const key = v.getDotPath(issue);
  const cause = issue.expected === "never" && issue.type === "strict_object" ? "is unknown" : undefined;
  const fault = key ? `data.${key} ${cause ?? `cannot be used: ${issue.message}`}` : issue.message;
  throw new Declined(`the server sent ${what} that this client cannot apply (${fault})`);
}
