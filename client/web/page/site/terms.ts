/** Shows a run's terms: what it does, and what will leave this machine. */

import type { Checked, Job } from "../../src/index.ts";
import { byId, counted, listItems, make } from "../dom.ts";

export function showTerms({ job, leaves }: Checked): void {
  const facts = Object.entries({
    Name: job.name,
    Work: work(job),
    Columns: job.columns.join(", "),
    Privacy: privacy(job),
  }).filter(([, fact]) => fact);
  byId("job").replaceChildren(
    ...facts.flatMap(([name, fact]) => [make("dt", {}, name), make("dd", {}, fact)]),
  );
  byId("leaves").replaceChildren(...listItems(leaves));
}

function work({ kind, rounds, parameters, strategy }: Job): string {
  if (kind === "evaluate") return "Scores a model, and trains nothing";
  const size = parameters ? ` of ${counted(parameters, "parameter")}` : "";
  return `Trains a model${size}${rounds ? ` for ${counted(rounds, "round")}` : ""}${strategy && `, with ${strategy}`}`;
}

function privacy({ secure_aggregation, epsilon, unit }: Job): string {
  const hasNoise = epsilon !== null || unit === "example";
  if (secure_aggregation) return `Secure aggregation, ${hasNoise ? "with" : "without"} differential privacy`;
  return hasNoise
    ? "Differential privacy, without secure aggregation"
    : "Neither secure aggregation nor differential privacy";
}
