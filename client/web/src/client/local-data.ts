/** A device's own data, converted to what the server's model and schema expect. */

import type { Bundle, Signature } from "../core/bundle.ts";
import type { Dataset } from "../core/tensors.ts";
import { unlessAborted } from "../core/waiting.ts";
import {
  awaitsStatistics,
  decodeFormat,
  decodeSchema,
  forSite,
  preprocess,
  type RawData,
  readData,
  readsAlike,
  type Schema,
  type Source,
  type TextFormat,
} from "../data/index.ts";
import type { Description } from "../gen/federation_pb.ts";
import type { Context } from "./context.ts";
import type { Settings } from "./settings.ts";

/** The data function has nothing just now, so the device's seat should go to another. */
export class Unavailable extends Error {}

/** How a run reads data. */
export interface Reading {
  readonly schema: Schema;
  readonly signature: Signature;
  readonly format: TextFormat;
}

/** Tables are read as the experiment states, except where this device has said otherwise. */
export function readingOf(
  { schemaJson, formatJson }: Description,
  { index }: Bundle,
  own: Settings,
): Reading {
  const format = { ...decodeFormat(formatJson || "{}"), ...own.format };
  return { schema: decodeSchema(schemaJson || "{}"), signature: index.signature, format };
}

/** Reads and caches the data, and any test data. A function is asked for fresh data for each training task. */
export class LocalData {
  readonly #source: Source | (() => Promise<Source | null>);
  readonly #test: Source | undefined;
  #reading: Reading;
  #given: Source | null = null; // by the function, and not read yet
  #raw: RawData | undefined;
  #ready: Dataset | undefined;
  #testReady: Dataset | undefined;

  constructor({ settings: { data = [], test }, hooks, control }: Context, reading: Reading) {
    this.#source = data === "function" ? () => unlessAborted(hooks.data(), control.signal) : data;
    this.#test = test;
    this.#reading = reading;
  }

  get reading(): Reading {
    return this.#reading;
  }

  /** Read the data as a run now asks, so that a fault shows before the device joins. */
  async prepare(reading: Reading): Promise<void> {
    const rest = ({ signature, format }: Reading): string => JSON.stringify([signature, format]);
    if (!readsAlike(reading.schema, this.#reading.schema) || rest(reading) !== rest(this.#reading)) {
      this.#raw = undefined;
    }
    [this.#reading, this.#ready, this.#testReady] = [reading, undefined, undefined];
    if (awaitsStatistics(reading.schema)) await this.raw();
    else if (typeof this.#source !== "function") await Promise.all([this.forTask(), this.rawTest()]);
  }

  /** The data before any preprocessing. */
  async raw(): Promise<RawData> {
    this.#raw ??= await this.#read(await this.#take());
    return this.#raw;
  }

  async rawTest(): Promise<RawData | undefined> {
    return this.#test && this.#read(this.#test);
  }

  /** The preprocessed data. With `fresh`, a function is called again. */
  async forTask(fresh = false): Promise<Dataset> {
    if (fresh && typeof this.#source === "function") this.#raw = this.#ready = undefined;
    this.#ready ??= preprocess(await this.raw(), this.#reading.schema, this.#reading.signature);
    return this.#ready;
  }

  /** The preprocessed test data, which has no examples if none was given. */
  async forTest(): Promise<Dataset> {
    if (!this.#testReady) {
      const raw = await this.rawTest();
      this.#testReady = raw ? preprocess(raw, await this.siteSchema(), this.#reading.signature) : {};
    }
    return this.#testReady;
  }

  /** The schema with this site's statistics, if it standardizes by its own. */
  async siteSchema(): Promise<Schema> {
    const { schema, signature } = this.#reading;
    return schema.standardize === "site" ? forSite(await this.raw(), schema, signature) : schema;
  }

  /** Whether there is data. A function is asked, and its answer is kept for the next task. */
  async hasData(): Promise<boolean> {
    if (typeof this.#source !== "function") return true;
    this.#given ??= await this.#source();
    return this.#given !== null;
  }

  async #take(): Promise<Source> {
    if (typeof this.#source !== "function") return this.#source;
    const source = this.#given ?? (await this.#source());
    this.#given = null;
    if (source === null) throw new Unavailable("the client's data function has no data just now");
    return source;
  }

  #read(source: Source): Promise<RawData> {
    return readData(source, this.#reading.schema, this.#reading.signature, this.#reading.format);
  }
}
