/** The protection that a site insists on whatever the server asks, and the check of each job and task against it. */

import { Declined, InputError } from "../core/errors.ts";
import type { Task } from "../core/task.ts";
import type { Job } from "../wire/job.ts";
import type { Packing } from "./codecs/packing.ts";
import { gaussianDelta, precisionOf } from "./privacy/accounting.ts";
import { checkGrid } from "./privacy/noise.ts";
import { SecureSender } from "./secure-sender.ts";
import { type Link, plainSender, type Sender } from "./sender.ts";

export interface DemandOptions {
  /** Send nothing without secure aggregation. */
  readonly secureOnly?: boolean;
  /** The smallest secure sum to be part of. It implies `secureOnly`. */
  readonly minCohort?: number;
  /** The most ε that a run may spend, at `maxDelta`. Without `localNoise`, this rests on the server's word. */
  readonly maxEpsilon?: number;
  readonly maxDelta?: number;
  /** Add all the noise on this device, and count its ε here. */
  readonly localNoise?: boolean;
}

/** A device's own count of the privacy that it has spent in one run, as a sum of 1/σ². */
export interface Spent {
  readonly precision: number;
  /** The last round that was counted, and its part of the sum. */
  readonly round: number;
  readonly lastPrecision: number;
}

export const NOTHING_SPENT: Spent = { precision: 0, round: 0, lastPrecision: 0 };

const ASKED = { train: "an update", evaluate: "scores", measure: "the sums of the features" };
const ROUNDING = 1 + 1e-4; // by which two machines' figures for one ε may differ

/** A site's demands. Each check throws Declined, with the reason. */
export class Demands {
  readonly #secureOnly: boolean;
  readonly #minCohort: number;
  readonly #maxEpsilon: number | undefined;
  readonly #maxDelta: number;
  readonly #localNoise: boolean;

  constructor({
    secureOnly,
    minCohort,
    maxEpsilon,
    maxDelta = 1e-5,
    localNoise = false,
  }: DemandOptions = {}) {
    if (minCohort !== undefined && !(Number.isSafeInteger(minCohort) && minCohort >= 2)) {
      throw new InputError(
        `minCohort must be a whole number, and a sum hides nothing below 2; it is ${minCohort}`,
      );
    }
    if (maxEpsilon !== undefined && !(maxEpsilon > 0 && maxEpsilon < Infinity)) {
      throw new InputError(`maxEpsilon must be above 0, not ${maxEpsilon}`);
    }
    if (!(maxDelta > 0 && maxDelta < 1))
      throw new InputError(`maxDelta must be between 0 and 1, not ${maxDelta}`);
    if (localNoise && !maxEpsilon) throw new InputError("localNoise needs maxEpsilon, or any noise would do");
    this.#secureOnly = Boolean(secureOnly || minCohort);
    this.#minCohort = minCohort ?? 2;
    this.#maxEpsilon = maxEpsilon;
    this.#maxDelta = maxDelta;
    this.#localNoise = localNoise;
  }

  /** Check the terms that a server states, before any data is read. */
  checkJob(job: Job): void {
    if (job.unit !== "client") throw new Declined("the run trains with DP-SGD, which needs a Python device");
    if (job.id && !job.secure_aggregation) this.#allowInClear(ASKED[job.kind]);
    if (!this.#maxEpsilon) return;
    const required = `this client requires ε ≤ ${this.#maxEpsilon} at δ ≤ ${this.#maxDelta}`;
    if (job.epsilon === null || job.delta === null) {
      throw new Declined(`the server states no differential privacy for the run, and ${required}`);
    }
    if (job.epsilon > this.#maxEpsilon * ROUNDING || job.delta > this.#maxDelta) {
      throw new Declined(
        `the run has ε = ${job.epsilon.toPrecision(4)} at δ = ${job.delta}, and ${required}`,
      );
    }
    if (this.#localNoise && !job.local_noise) {
      throw new Declined("the run's noise is added by the server, and this client requires its own");
    }
  }

  /** Check that the features' sums may go with a check-in, in the clear and without noise. */
  allowStatistics(): void {
    this.#allowInClear(ASKED.measure);
    this.#allowWithoutNoise(ASKED.measure);
  }

  /**
   * Check a task against the job's terms and these. If it adds to what the run has `spent`, this returns a new
   * count, which must be stored before the task is done. Otherwise it returns `spent` itself.
   */
  checkTask(task: Task, job: Job, spent: Spent): Spent {
    if (job.kind === "evaluate" && task.kind === "train") {
      throw new Declined("the server asks for training in a job that it said would only evaluate");
    }
    if (job.rounds !== null && task.round > job.rounds) {
      throw new Declined(`the server asks for more than the ${job.rounds} rounds that it stated`);
    }
    if (task.kind === "train" && !keepsLimits(task, job)) {
      throw new Declined("the server's task has other participation limits than it stated");
    }
    if (task.shares && task.clipping) checkGrid(task.clipping, task.shares);
    if (!protects(task)) this.#allowWithoutNoise(ASKED[task.kind]);
    return this.#localNoise ? this.#charge(task, spent) : spent;
  }

  /** The plain or the secure sender, as the task asks and these demands allow. */
  sender(link: Link, task: Task, packing: Packing): Sender {
    if (task.masking) return new SecureSender(link, task, task.masking, packing, this.#minCohort);
    if (task.shares || (task.kind === "measure" && !task.moments)) {
      const what = task.shares ? "an update with only a share of the noise" : ASKED.measure;
      throw new Declined(`the server asks for ${what} in a task without secure aggregation`);
    }
    this.#allowInClear(ASKED[task.kind]);
    return plainSender(link, packing);
  }

  #charge(task: Task, spent: Spent): Spent {
    if (task.round < spent.round) {
      throw new Declined(
        `this device has counted its ε up to round ${spent.round}, and the server has gone back. ` +
          `Its operator can run fedort steer --write-off ${spent.round}`,
      );
    }
    // A round's noise is drawn once, under whichever of its tasks gets that far. So the least counts.
    const [counted, own] = [task.round === spent.round ? spent.lastPrecision : 0, precisionOf(task)];
    if (own <= counted) return spent;
    const [precision, most] = [spent.precision + own - counted, this.#maxEpsilon ?? 0];
    if (!(gaussianDelta(precision, most * ROUNDING) <= this.#maxDelta)) {
      throw new Declined(`this task would bring ε beyond this client's ${most}`);
    }
    return { precision, round: task.round, lastPrecision: own };
  }

  #allowInClear(what: string): void {
    if (!this.#secureOnly) return;
    throw new Declined(`the server asks for ${what} without secure aggregation, which this client requires`);
  }

  #allowWithoutNoise(what: string): void {
    if (!this.#maxEpsilon) return;
    throw new Declined(`the server asks for ${what} without the differential privacy that it stated`);
  }
}

function keepsLimits(
  { limits }: Task,
  { max_participations: most, min_separation: separation }: Job,
): boolean {
  const isUnlimited = most === null && separation === 1;
  return isUnlimited || ((limits?.most ?? null) === most && limits?.separation === separation);
}

/** Whether the task has differential privacy for all of a client's data. */
function protects({ kind, moments, clipping }: Task): boolean {
  return kind === "measure" ? moments?.by_example === false : kind === "train" && clipping !== undefined;
}
