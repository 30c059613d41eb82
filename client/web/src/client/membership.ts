/** A device's standing in each run: whether it takes part, what it has spent, and when its state can go. */

import { Declined } from "../core/errors.ts";
import { allows, type Participation, type Task } from "../core/task.ts";
import { unlessAborted } from "../core/waiting.ts";
import { Abstention, type Description, Failure, type Lease } from "../gen/federation_pb.ts";
import { Demands, NOTHING_SPENT, type Spent, Withheld } from "../sending/index.ts";
import { nameFor, prune } from "../store/store.ts";
import { decodeJob, type Job } from "../wire/job.ts";
import { printable } from "../wire/protocol.ts";
import { INDEX } from "./bundles.ts";
import type { Context } from "./context.ts";

const KEPT_RUNS = 3; // the latest, whose state stays in case they are extended
const ABANDONED_MS = 90 * 86_400_000; // after which a run that was never heard to end is taken to have

/** The site will not take part, for a reason that the server is told as a bare code. */
export class Abstains extends Declined {
  readonly abstention: Abstention;

  constructor(abstention: Abstention, message: string) {
    super(message);
    this.abstention = abstention;
  }
}

/** What is stored of each run. It outlasts the run's state. */
interface RunRecord {
  readonly key: string;
  readonly id: string;
  readonly server: string;
  readonly standing: "seen" | "joined" | "declined" | "over";
  readonly changed: number;
  /** The terms that the site has approved. */
  readonly approved?: string;
  readonly spent: Spent;
  /** Each round for which an update has left the device, which cannot know whether the server used it. */
  readonly turns: Participation;
}

/** Holds the device's records, and applies its site's conditions to each job and each task. */
export class Membership {
  readonly #context: Context;
  readonly #demands: Demands;
  readonly #runs = new Map<string, RunRecord>();
  #job = decodeJob("");
  #key = "";
  #terms = "";

  private constructor(context: Context) {
    this.#context = context;
    this.#demands = new Demands(context.settings.demands);
  }

  static async load(context: Context): Promise<Membership> {
    const membership = new Membership(context);
    for (const key of await context.store.keys(membership.#recordKey(""))) {
      const run = await context.store.get<RunRecord>(key);
      if (run) membership.#runs.set(run.key, run);
    }
    return membership;
  }

  /** The current run's. */
  get job(): Job {
    return this.#job;
  }

  /** A digest of the current run's terms and bundle. */
  get terms(): string {
    return this.#terms;
  }

  /** The prefix of the keys under which the current run's state is stored. */
  get home(): string {
    return homeOf(this.#key);
  }

  get isMember(): boolean {
    return this.#runs.get(this.#key)?.standing === "joined";
  }

  get turns(): Participation {
    return this.#runs.get(this.#key)?.turns ?? { count: 0, lastRound: 0 };
  }

  /** The ids of the runs whose end it has not heard of. */
  get openRuns(): string[] {
    return this.#here().flatMap(({ id, standing }) => (standing === "over" ? [] : id));
  }

  /** The id of the run that it was last in, unless it has heard of that one's end. */
  get unfinished(): string | undefined {
    const last = this.#here().at(-1);
    return last?.standing === "joined" ? last.id : undefined;
  }

  /** Make the described run the current one. */
  consider({ jobJson, files }: Description): void {
    const [job, bundle] = [decodeJob(jobJson), files[INDEX]?.digest];
    this.#job = job;
    this.#key = this.#keyFor(job.id || bundle);
    this.#terms = nameFor({ ...job, name: "" }, bundle); // a standby has another name
  }

  /** Ask the site, if it wants to be asked. Throws Declined unless it agrees to the job. */
  async seekConsent(): Promise<void> {
    const [{ settings, hooks, connection, control }, job] = [this.#context, this.#job];
    // DP-SGD is beyond this device, and no demand of its site's.
    if (job.unit === "client") this.demanding((demands) => demands.checkJob(job));
    else this.#demands.checkJob(job);
    if (!settings.asksApproval || (await this.#record()).approved === this.#terms) return;
    connection.speakOf(job.id, Abstention.AWAITS_APPROVAL);
    await connection.announce();
    if (!(await unlessAborted(hooks.approve(job), control.signal))) {
      throw new Abstains(
        Abstention.NOT_APPROVED,
        `this site has not approved ${printable(job.name) || "the run"}`,
      );
    }
    await this.#update({ approved: this.#terms });
  }

  /** Consult the site's demands, so that the server hears of a refusal as a want of privacy. */
  demanding<T>(consult: (demands: Demands) => T): T {
    try {
      return consult(this.#demands);
    } catch (error) {
      throw error instanceof Declined ? new Abstains(Abstention.PRIVACY, error.message) : error;
    }
  }

  async join(): Promise<void> {
    this.#context.connection.speakOf(this.#job.id);
    await this.#update({ standing: "joined" });
    for (const { key, standing, changed } of this.#here().slice(0, -KEPT_RUNS)) {
      const isDone = standing === "over" || Date.now() - changed > ABANDONED_MS;
      if (isDone) await prune(this.#context.store, homeOf(key));
    }
  }

  /** Stay out of the run, and tell the server so. */
  async decline(why: Abstention): Promise<void> {
    this.#context.connection.speakOf(this.#job.id, why);
    await this.#context.connection.announce();
    await this.#update({ standing: "declined" });
  }

  /** Record the end of the current run, or of an earlier one. */
  async end(runId?: string): Promise<void> {
    const run = this.#runs.get(runId === undefined ? this.#key : this.#keyFor(runId));
    if (run && run.standing !== "over") await this.#write({ ...run, standing: "over" });
  }

  /** Throw Declined if a task goes beyond the job's terms, and Withheld if it is beyond its own limits. */
  async checkTask(lease: Lease, task: Task): Promise<void> {
    if (this.#job.id && this.#job.id !== lease.runId) {
      throw new Declined("the server sent a task of another run than the one that it described");
    }
    const { spent, turns } = await this.#record();
    const now = this.demanding((demands) => demands.checkTask(task, this.#job, spent));
    if (now !== spent) await this.#update({ spent: now });
    if (task.limits && !allows(task.limits, turns, task.round)) {
      const taken = `it has taken part in ${turns.count} rounds, the last being ${turns.lastRound}`;
      throw new Withheld(Failure.INELIGIBLE, `${taken}, so the run's limits keep it out of this one`);
    }
  }

  /** Count the task's round durably. Call this before sending. */
  async takeTurn({ limits, round }: Task): Promise<void> {
    const { count, lastRound } = this.turns;
    if (limits && round !== lastRound) await this.#update({ turns: { count: count + 1, lastRound: round } });
  }

  /** The current run's record. It is read afresh, since without a lock another tab may have had the id. */
  async #record(): Promise<RunRecord> {
    const [{ store, connection }, key] = [this.#context, this.#key];
    const run = (await store.get<RunRecord>(this.#recordKey(key))) ?? {
      ...{ key, id: this.#job.id, server: connection.address, changed: Date.now() },
      ...{ standing: "seen", spent: NOTHING_SPENT, turns: { count: 0, lastRound: 0 } },
    };
    this.#runs.set(key, run);
    return run;
  }

  async #update(changes: Partial<RunRecord>): Promise<void> {
    const server = this.#context.connection.address;
    await this.#write({ ...(await this.#record()), ...changes, server, changed: Date.now() });
  }

  async #write(run: RunRecord): Promise<void> {
    await this.#context.store.set(this.#recordKey(run.key), run);
    this.#runs.set(run.key, run);
  }

  /** The runs of this server, the newest last. */
  #here(): RunRecord[] {
    const runs = [...this.#runs.values()].filter(({ server }) => server === this.#context.connection.address);
    return runs.sort((one, other) => one.changed - other.changed);
  }

  /** A run keeps its state if its server moves to another address. */
  #keyFor(runId: string | undefined): string {
    return nameFor(runId, this.#context.connection.id);
  }

  #recordKey(key: string): string {
    return `runs/${nameFor(this.#context.connection.id)}/${key}`;
  }
}

function homeOf(key: string): string {
  return `states/${key}/`;
}
