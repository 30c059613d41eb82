/** What a program gives to a `Client`, and what it gets back. */

import type { Tensor } from "../core/tensors.ts";
import type { Answer, Source, Summary, TextFormat } from "../data/index.ts";
import type { Job } from "../wire/job.ts";

/** Gives the data for each round, or null while there is none. */
export type DataFunction = () => Source | null | Promise<Source | null>;

export interface ClientOptions {
  /** A CSV file, rows, arrays by name, or a function. Without it, the client can only check and predict. */
  readonly data?: Source | DataFunction;
  /** What to evaluate on, if the run asks for the sites' test data. */
  readonly test?: Source;
  /** How a CSV file was saved. What is left out is detected. */
  readonly format?: TextFormat;
  /** For a server that needs no invitation. By default it is the data file's name, without the extension. */
  readonly id?: string;
  /** An invitation, or its link. Its key is stored, so later clients of this server need none. */
  readonly invitation?: string;

  /** Decline a run that does not use secure aggregation. */
  readonly secureOnly?: boolean;
  /** The smallest secure sum to be part of. */
  readonly minCohort?: number;
  /** Decline a run that is not differentially private within this ε, at `maxDelta` (1e-5 by default). */
  readonly maxEpsilon?: number;
  readonly maxDelta?: number;
  /** Decline a run unless this device adds all the noise that protects it. */
  readonly localNoise?: boolean;
  /** Asked before any data is read for a job. A yes is stored with the job's terms. */
  readonly approve?: (job: Job) => boolean | Promise<boolean>;
  /** Go on to the server's next run, so that only `stop` ends `run`. */
  readonly stay?: boolean;
  /**
   * How many seconds to keep trying a server that does not answer. By default `check` tries for 30, and `run`
   * for 300 before the first answer and for ever after it.
   */
  readonly wait?: number;
  /** Decline a model whose files, weights or algorithm's variables are larger. It is 256 MiB by default. */
  readonly maxBytes?: number;

  /** Download and store each round's model, for `predict`. Giving `onModel` implies it. */
  readonly keepModel?: boolean;
  readonly onModel?: (model: Model) => void;
  readonly onProgress?: (activity: Activity) => void;

  /** Where state is kept: an IndexedDB database ("fedort"), or in Node a folder (".fedort"). */
  readonly state?: string;
  /** In a browser, the address of the script that `fedort/worker` is bundled into. */
  readonly worker?: string | URL;
  /** In a browser, the address of ort-wasm-simd-threaded.wasm. By default it is beside the Worker's script. */
  readonly wasm?: string | URL;
}

/** What a client is doing. */
export type Activity =
  /** `done` and `total` are bytes in a transfer, and otherwise steps. The bundle comes in round 0. */
  | {
      readonly stage: "downloading" | "training" | "evaluating" | "uploading" | "reported";
      readonly round: number;
      readonly done: number;
      readonly total: number;
      readonly loss?: number;
    }
  /** It waits for another tab with this id to close, the server to answer, a job, a task, or data. */
  | { readonly stage: "waiting"; readonly on: "tab" | "server" | "job" | "task" | "data" }
  | { readonly stage: "joined"; readonly id: string; readonly job: Job }
  /** Something went wrong that does not end the client's part, such as an update that was refused. */
  | { readonly stage: "warning"; readonly message: string };

/** What `check` found. */
export interface Checked {
  readonly id: string;
  readonly job: Job;
  /** What was read, if the client has data. */
  readonly summary?: Summary;
  /** In sentences, what will leave this machine if it joins. */
  readonly leaves: readonly string[];
}

/** The model that a client keeps: that of a run after a round. */
export interface Model {
  readonly run: string;
  readonly round: number;
}

export interface Predicted {
  readonly model: Model;
  /** Logits, or standardized values, with a row for each example. */
  readonly scores: Tensor<Float32Array>;
  /** The same as class names or in the target's units. It is absent for dense outputs, such as masks. */
  readonly answers?: readonly Answer[];
}
