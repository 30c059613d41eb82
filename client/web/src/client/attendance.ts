/** A device's outer loop: it learns which run the server has, and joins it, declines it or waits. */

import { create } from "@bufbuild/protobuf";
import { Declined, FedortError, InputError } from "../core/errors.ts";
import { bounded, now } from "../core/waiting.ts";
import { awaitsStatistics, measure } from "../data/index.ts";
import { Abstention, type Description, type End, StatisticsSchema } from "../gen/federation_pb.ts";
import { decodeJob } from "../wire/job.ts";
import { jsonDigest, printable } from "../wire/protocol.ts";
import { LinkError, LinkRefused, Outdated } from "../wire/retrying.ts";
import { fetchBundle, fetchEngine, INDEX } from "./bundles.ts";
import type { Context } from "./context.ts";
import { LocalData, readingOf, Unavailable } from "./local-data.ts";
import { Abstains, type Membership } from "./membership.ts";
import { Session } from "./session.ts";

const RETRY_SECONDS = { first: 15, longest: 3600 }; // before a declined run is tried again
const DATA_SECONDS = { first: 1, longest: 60 }; // between two calls of a data function that has nothing
const VISIT_SECONDS = 5;

/** One start of a client. Unless it stays, it ends with its first run, and a declined run is an error. */
export class Attendance {
  readonly #context: Context;
  readonly #membership: Membership;
  readonly #earlier: string[];
  #data: LocalData | undefined;
  #joined: string | undefined; // the id of the run that it is in
  #retry = { terms: "", at: 0, pause: 0 }; // of a declined run

  constructor(context: Context, membership: Membership, earlier: string[]) {
    this.#context = context;
    this.#membership = membership;
    this.#earlier = earlier;
    this.#joined = membership.unfinished;
  }

  /** Take part until the run is complete, or for ever if the client stays. */
  async run(): Promise<void> {
    const { connection, control, settings } = this.#context;
    for (;;) {
      const end = await this.#nextEnd();
      const stopped = end.error && `the server stopped the run: ${printable(end.error)}`;
      if (!settings.stay) {
        if (stopped) throw new FedortError(stopped);
        return;
      }
      if (stopped) control.warn(stopped);
      this.#joined = this.#data = undefined;
      await connection.leave();
    }
  }

  async #nextEnd(): Promise<End> {
    const { connection, control } = this.#context;
    for (;;) {
      try {
        const end = await this.#visit(await connection.describe(this.#membership.openRuns));
        if (end) return end;
      } catch (error) {
        if (error instanceof Outdated)
          await control.pause(0.05); // it has another run, bundle or schema
        else if (error instanceof Unavailable) await this.#standBy();
        else throw error;
      }
    }
  }

  /** Act on what the server has. Returns the end of the run that this client was in, once it comes. */
  async #visit(description: Description): Promise<End | undefined> {
    const [{ control, settings }, membership, own] = [this.#context, this.#membership, this.#joined];
    for (const runId of Object.keys(description.earlierEnds)) await membership.end(runId);
    if (own && Object.hasOwn(description.earlierEnds, own)) return description.earlierEnds[own];
    // A queue's paused job comes back, so a client that does not stay joins no other meanwhile.
    const isBound = own && description.hasQueue && !settings.stay;
    if (description.files[INDEX] && !(isBound && decodeJob(description.jobJson).id !== own)) {
      membership.consider(description);
      const isMissed = settings.stay && description.end && !membership.isMember;
      const end = isMissed ? undefined : await this.#try(description);
      if (end) {
        await membership.end();
        return end;
      }
    }
    control.waitOn("job");
    await control.pause(bounded(description.waitSeconds || VISIT_SECONDS, 0.05, 3600));
    return undefined;
  }

  /** Take part, if the site agrees and is able to. */
  async #try(description: Description): Promise<End | undefined> {
    const [{ control, settings }, { terms }, last] = [this.#context, this.#membership, this.#retry];
    if (terms === last.terms && now() < last.at) return undefined;
    try {
      await this.#membership.seekConsent();
      return await this.#takePart(description);
    } catch (error) {
      if (!(error instanceof FedortError) || error instanceof LinkError || error instanceof LinkRefused)
        throw error;
      const why = abstentionFor(error);
      await this.#membership.decline(why);
      if (!settings.stay) throw error;
      control.warn(`declining the run: ${error.message}`);
      // The site may mend its data, and then need not restart. Its refusal stands.
      const pause =
        terms === last.terms ? Math.min(2 * last.pause, RETRY_SECONDS.longest) : RETRY_SECONDS.first;
      this.#retry = { terms, pause, at: why === Abstention.NOT_APPROVED ? Infinity : now() + pause };
      this.#joined = this.#data = undefined;
      return undefined;
    }
  }

  async #takePart(description: Description): Promise<End> {
    const [context, membership, { job }] = [this.#context, this.#membership, this.#membership];
    const bundle = await fetchBundle(description, context);
    const reading = readingOf(description, bundle, context.settings);
    if (!this.#data || this.#joined !== job.id) this.#data = new LocalData(context, reading);
    const data = this.#data;
    await data.prepare(reading);
    await fetchEngine(context); // before joining, so that no round waits for it
    await membership.join();
    this.#joined = job.id;
    const sendsSums = awaitsStatistics(reading.schema) && !description.masksStatistics;
    if (sendsSums) membership.demanding((demands) => demands.allowStatistics());
    const sums = sendsSums ? measure(await data.raw(), reading.schema, reading.signature) : undefined;
    context.control.tell({ stage: "joined", id: context.connection.id, job });
    return new Session(context, membership, bundle, data).run({
      bundleSha256: description.files[INDEX]?.digest,
      schemaSha256: jsonDigest(description.schemaJson),
      jobSha256: jsonDigest(description.jobJson),
      statistics: sums && create(StatisticsSchema, sums),
      earlierInstances: this.#earlier,
    });
  }

  /** Give up the seat until the data function has something again. */
  async #standBy(): Promise<void> {
    const { connection, control } = this.#context;
    control.waitOn("data");
    await connection.leave();
    let pause = DATA_SECONDS.first;
    do {
      await control.pause(pause);
      pause = Math.min(2 * pause, DATA_SECONDS.longest);
    } while (this.#data && !(await this.#data.hasData()));
  }
}

function abstentionFor(error: FedortError): Abstention {
  if (error instanceof Abstains) return error.abstention;
  return error instanceof InputError && !(error instanceof Declined) ? Abstention.DATA : Abstention.MODEL;
}
