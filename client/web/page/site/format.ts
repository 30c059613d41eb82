/** The controls that say how a file was saved. */

import type { TextFormat } from "../../src/index.ts";
import { byId } from "../dom.ts";

/** Only the keys that the person has set, so that the run's own hold for the rest. */
export function chosenFormat(): TextFormat {
  const header = byId("header", HTMLInputElement);
  const choices = ["encoding", "separator", "decimal"].map((key) => [
    key,
    byId(key, HTMLSelectElement).value,
  ]);
  const row = header.validity.valid ? header.valueAsNumber : undefined;
  return Object.fromEntries([...choices, ["header", row]].filter(([, value]) => value));
}
