/** A trial of the data against the server's model and schema, and what joining would send. */

import type { Bundle } from "../core/bundle.ts";
import { FedortError } from "../core/errors.ts";
import { awaitsStatistics, preprocess, type Schema, type Summary } from "../data/index.ts";
import { slice } from "../engine/batches.ts";
import { score } from "../engine/evaluator.ts";
import { Graph } from "../engine/graph.ts";
import { Demands } from "../sending/index.ts";
import { decodeJob, type Job } from "../wire/job.ts";
import { Outdated } from "../wire/retrying.ts";
import type { Checked } from "./api.ts";
import { fetchBundle, fetchEngine, INDEX } from "./bundles.ts";
import type { Context } from "./context.ts";
import { LocalData, readingOf } from "./local-data.ts";

export async function check(context: Context): Promise<Checked> {
  for (;;) {
    try {
      return await checkOnce(context);
    } catch (error) {
      if (!(error instanceof Outdated)) throw error;
      await context.control.pause(0.05);
    }
  }
}

async function checkOnce(context: Context): Promise<Checked> {
  const { connection, settings } = context;
  const description = await connection.describe();
  if (!description.files[INDEX]) throw new FedortError(`the server at ${connection.address} has no job yet`);
  const [job, demands] = [decodeJob(description.jobJson), new Demands(settings.demands)];
  demands.checkJob(job);
  const bundle = await fetchBundle(description, context);
  const reading = readingOf(description, bundle, settings);
  const isMeasured = awaitsStatistics(reading.schema);
  if (isMeasured && !description.masksStatistics) demands.allowStatistics();
  const checked = { id: connection.id, job, leaves: leaving(job, isMeasured) };
  if (settings.data === undefined) return checked;
  await fetchEngine(context);
  return { ...checked, summary: await trial(new LocalData(context, reading), bundle) };
}

/** Free sizes can only be judged by running the model, for which any weights and any statistics will do. */
async function trial(data: LocalData, bundle: Bundle): Promise<Summary> {
  const [{ schema, signature }, raw] = [data.reading, await data.raw()];
  await data.rawTest();
  const provisional: Schema = {
    ...schema,
    mean: schema.mean ?? (schema.standardize === true ? [0] : undefined),
    target_mean: schema.target_mean ?? (schema.standardize_target ? [0] : undefined),
  };
  const sample = preprocess({ ...raw, arrays: slice(raw.arrays, 0, 2) }, provisional, signature);
  const graph = await Graph.load(bundle.evalGraph, bundle.constants, bundle.index.optimize);
  try {
    await score({ graph, bundle, weights: new Float32Array(bundle.manifest.size) }, sample);
  } finally {
    await graph.release();
  }
  return raw.summary;
}

function leaving(job: Job, isMeasured: boolean): string[] {
  const size = job.parameters ? `, ${job.parameters.toLocaleString("en")} numbers` : "";
  const where = job.local_noise || job.noise === "distributed" ? "on this device" : "by the server";
  const privacy = `ε = ${Number(job.epsilon?.toPrecision(3))} at δ = ${job.delta}`;
  const sentences = [
    "This device's name, and what it is doing.",
    isMeasured && "Once, to standardize the data: the count, sum and spread of each feature.",
    job.kind === "train" && `In each round: how training here has changed the model${size}.`,
    job.kind === "train" &&
      (job.epsilon === null
        ? "With that, the number of examples and their loss."
        : `That change is clipped, and noise is added ${where}, for differential privacy with ${privacy}.`),
    "If the server asks for an evaluation: counts and sums that say how well the model does here.",
    job.secure_aggregation
      ? "Results are masked, so that the server learns only their sum over several devices."
      : "The server sees this device's own results, from which something of the data can be inferred.",
    job.secure_aggregation && job.epsilon === null && "The number of examples here is not masked.",
  ];
  return sentences.filter((sentence) => sentence !== false);
}
