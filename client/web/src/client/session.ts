/** A device's check-in loop: it takes leases, does their tasks and sends the results. */

import { type Bundle, ParameterSplit } from "../core/bundle.ts";
import { Declined, DivergedError, FedortError, InputError } from "../core/errors.ts";
import {
  decodeTask,
  drawsNoise,
  forClient,
  isPrivate,
  keepsState,
  type Task,
  version,
} from "../core/task.ts";
import { bounded } from "../core/waiting.ts";
import { asSums, awaitsStatistics, boundedSums, measure } from "../data/index.ts";
import * as pb from "../gen/federation_pb.ts";
import {
  type Link,
  measurementUpdate,
  Refused,
  type Sender,
  Stages,
  type Update,
  Withheld,
} from "../sending/index.ts";
import { KeptStates } from "../store/kept.ts";
import { nameFor } from "../store/store.ts";
import type { CheckInRequest } from "../wire/connection.ts";
import { jsonDigest } from "../wire/protocol.ts";
import { LinkError, LinkRefused, Outdated } from "../wire/retrying.ts";
import type { Model } from "./api.ts";
import type { Context } from "./context.ts";
import { Downloads } from "./downloads.ts";
import type { LocalData } from "./local-data.ts";
import { Abstains, type Membership } from "./membership.ts";
import { Participant, variablesOf, withOwnWeights } from "./participant.ts";
import { SentUpdate } from "./sent.ts";

/** A lease, with what is needed to do its task and to send the result. */
interface Assignment {
  readonly lease: pb.Lease;
  readonly task: Task;
  readonly split: ParameterSplit;
  /** Only for training. */
  readonly program?: pb.LinkedProgram;
  readonly stages: Stages;
  readonly sender: Sender;
}

/** The loop for one bundle and schema. When the server changes either, the client starts another. */
export class Session {
  readonly #context: Context;
  readonly #membership: Membership;
  readonly #bundle: Bundle;
  readonly #data: LocalData;
  readonly #kept: KeptStates;
  readonly #sent: SentUpdate;
  readonly #downloads: Downloads;
  readonly #participant: Participant;
  readonly #wantsModel: boolean;
  #last: Assignment | undefined;
  #done: { readonly asked: string; readonly update: Update } | undefined; // a second attempt may ask again
  #trained: { readonly steps: number; readonly loss?: number } = { steps: 0 };
  #model: Model | undefined; // the last that it kept

  constructor(context: Context, membership: Membership, bundle: Bundle, data: LocalData) {
    const { store, control, connection, settings } = context;
    this.#context = context;
    this.#membership = membership;
    this.#bundle = bundle;
    this.#data = data;
    this.#kept = new KeptStates(store, membership.home, (message) => control.warn(message));
    this.#sent = new SentUpdate(store, membership.home);
    this.#downloads = new Downloads(context);
    this.#participant = new Participant(connection.id, bundle, control);
    // A model that is only scored is not the device's own.
    this.#wantsModel = settings.keepsModel && membership.job.kind === "train";
  }

  /** Check in and work until the run is over. */
  async run(request: CheckInRequest): Promise<pb.End> {
    try {
      for (;;) {
        const { count, lastRound } = this.#membership.turns;
        const { newest, answer } = await this.#context.connection.checkIn({
          ...request,
          wantsLinked: true,
          wantsModel: this.#wantsModel,
          participations: count,
          lastParticipation: BigInt(lastRound),
        });
        const end = await this.#answer(answer, newest);
        if (end) return end;
      }
    } finally {
      await this.#participant.release();
    }
  }

  async #answer(answer: pb.CheckInReply["answer"], newest?: pb.Model): Promise<pb.End | undefined> {
    const { connection, control } = this.#context;
    const keepNewest = () => unlessOutdated(newest && this.#keepModel(newest));
    if (answer.case === "lease") {
      const [lease, task] = [answer.value, forClient(decodeTask(answer.value.taskJson), connection.id)];
      await control.whileBeating(connection.beatFor(lease, version(task), !this.#wantsModel), async () => {
        await keepNewest();
        await unlessOutdated(this.#serve(lease, task));
      });
      return undefined;
    }
    await keepNewest();
    switch (answer.case) {
      case "wait": {
        const [{ upcoming, seconds }, last] = [answer.value, this.#last];
        if (upcoming && last)
          await unlessOutdated(this.#downloads.weights(upcoming, last.task.round + 1, last.split));
        control.waitOn("task");
        await control.pause(bounded(seconds, 0, 3600));
        return undefined;
      }
      case "end":
        if (!answer.value.error) await this.#sent.forget();
        return answer.value;
      case "bundleChanged":
        throw new Outdated();
      default:
        throw new Declined("the server gave an answer that this fedort does not know; upgrade it");
    }
  }

  /** Do a lease's task and send the update, or report why that failed. */
  async #serve(lease: pb.Lease, task: Task): Promise<void> {
    const [{ connection, control }, { round }] = [this.#context, task];
    const fail = (value: pb.Failure) =>
      unlessOutdated(connection.report({ leaseId: lease.id, outcome: { case: "failure", value } }));
    try {
      this.#last = await this.#accept(lease, task);
      const update = await this.#updateFor(this.#last);
      await this.#membership.takeTurn(task);
      control.advance(pb.Stage.UPLOADING);
      await this.#last.sender.send(update);
      const { steps, loss } = this.#trained;
      if (task.kind === "train") control.tell({ stage: "reported", round, done: steps, total: steps, loss });
    } catch (error) {
      if (error instanceof Refused) {
        this.#done = undefined;
        control.warn(`round ${round}: the server refused the update: ${error.message}`);
      } else if (error instanceof DivergedError || error instanceof Withheld) {
        await fail(error instanceof Withheld ? error.failure : pb.Failure.DIVERGED); // the server decides what follows
        control.warn(`round ${round}: ${error.message}`);
      } else {
        if (error instanceof FedortError && !(error instanceof LinkError || error instanceof LinkRefused)) {
          await fail(error instanceof Abstains ? pb.Failure.DECLINED : pb.Failure.UNSPECIFIED);
          error.message = `round ${round}: ${error.message}`;
        }
        throw error;
      }
    }
  }

  async #accept(lease: pb.Lease, task: Task): Promise<Assignment> {
    const [{ manifest }, membership] = [this.#bundle, this.#membership];
    if (lease.manifestSha256 !== jsonDigest(JSON.stringify({ parameters: manifest.parameters }))) {
      throw new FedortError("the server's weights are for another manifest than the bundle that it sent");
    }
    await membership.checkTask(lease, task);
    const split = new ParameterSplit(manifest, task.personal);
    const program = task.kind === "train" ? await this.#downloads.program(lease, task.round) : undefined;
    const stages = new Stages(task, split, program?.variables);
    const sender = membership.demanding((demands) =>
      demands.sender(this.#link(lease, task), task, stages.packing),
    );
    return { lease, task, split, program, stages, sender };
  }

  #link({ id: leaseId, manifestSha256 }: pb.Lease, { round }: Task): Link {
    const { connection, control } = this.#context;
    return {
      upload: (content) => connection.upload(leaseId, content, control.transfer("uploading", round)),
      report: (result) =>
        connection.report({ leaseId, outcome: { case: "result", value: { ...result, manifestSha256 } } }),
      exchange: (request) => {
        control.advance(pb.Stage.UPLOADING); // the wait is not this device's doing
        return connection.exchange({ ...request, leaseId });
      },
    };
  }

  /** The update for a task: the one already made for it, or else a new one. */
  async #updateFor(assignment: Assignment): Promise<Update> {
    const { lease, task, sender } = assignment;
    const numbers = [lease.countedRound, task.seed].map(String);
    const asked = nameFor(lease.weights?.digest, numbers, { ...task, seed: 0, attempt: 0 });
    if (this.#done?.asked !== asked) {
      [this.#done, this.#trained] = [undefined, { steps: 0 }];
      const work = (): Promise<Update> => this.#work(assignment);
      const mustRepeat = drawsNoise(task) || (task.kind === "train" && sender.mustRepeat);
      const update = await (mustRepeat ? this.#sent.once(lease, task, work) : work());
      // Only once it is stored, or the refusal would tell of a draw that is redone.
      if (drawsNoise(task)) sender.check(update);
      this.#done = { asked, update };
    }
    return this.#done.update;
  }

  /** Download the weights, train or evaluate, and store the new state. */
  async #work({ lease, task, split, program, stages, sender }: Assignment): Promise<Update> {
    const { control, connection } = this.#context;
    control.advance(pb.Stage.READING);
    if (task.kind === "measure") return this.#measure(task);
    const data = await (task.scope === "test"
      ? this.#data.forTest()
      : this.#data.forTask(task.kind === "train"));
    control.advance(pb.Stage.DOWNLOADING);
    const counted = Number(lease.countedRound);
    const state = keepsState(task) ? await this.#kept.read(counted, version(task) + 1) : {};
    const given = await this.#downloads.given(
      lease,
      task.round,
      split,
      state,
      program && variablesOf(program, "server"),
    );
    const work = { task, split, given, state, data, schema: this.#data.reading.schema };
    if (!program) return this.#participant.evaluate(work);
    const trained = await this.#participant.train(work, program).catch((error: unknown) => {
      // Reporting a failure would leak something about the data that ε does not account for.
      if (!(error instanceof DivergedError && isPrivate(task))) throw error;
      control.warn(`round ${task.round}: ${error.message}, so it sends no change`);
      return stages.noChange(state);
    });
    if ("steps" in trained) this.#trained = { steps: trained.steps, loss: trained.loss };
    const { update, kept } = stages.outgoing(connection.id, trained, state);
    if (!drawsNoise(task)) sender.check(update);
    // It must be durable before the update can count.
    if (keepsState(task)) await this.#kept.write(task.round, kept, counted, Number(lease.keepStates));
    return update;
  }

  async #measure(task: Task): Promise<Update> {
    const [{ schema, signature }, { moments }] = [this.#data.reading, task];
    if (!awaitsStatistics(schema)) {
      throw new InputError("the server asks for the sums of the features, and its schema needs none");
    }
    const raw = await this.#data.raw();
    const sums = moments
      ? boundedSums(raw, schema, signature, { ...moments, byExample: moments.by_example })
      : asSums(measure(raw, schema, signature));
    return measurementUpdate(task, sums);
  }

  /** Store the server's newest model, for prediction on the device. */
  async #keepModel(offer: pb.Model): Promise<void> {
    const [{ models, connection, control, hooks }, { index, manifest, constants }] = [
      this.#context,
      this.#bundle,
    ];
    const [model, last] = [{ run: offer.runId, round: Number(offer.round) }, this.#model];
    const [{ schema, format }, { predictor }] = [this.#data.reading, offer.extras];
    if ((last?.run === model.run && last.round === model.round) || awaitsStatistics(schema)) return;
    if (!predictor) {
      if (!last) control.warn("the model has only a loss, so there is nothing to predict with");
      this.#model = model;
      return;
    }
    const isPersonal = offer.personal.length > 0;
    const counted = Number(offer.countedRound);
    const state = isPersonal || counted ? await this.#kept.read(counted, model.round + 1) : {};
    const isTrained = model.round > 0 && (state.personal || !isPersonal || last);
    if (!isTrained && (await models.newest(connection.id))) return; // it must not replace a trained one
    const given = await this.#downloads.given(
      offer,
      model.round,
      new ParameterSplit(manifest, offer.personal),
      state,
    );
    const kept = {
      model,
      weights: withOwnWeights(given.weights, state),
      schema: await this.#data.siteSchema(),
      format,
      predictor: nameFor(predictor.digest, index.files),
    };
    const fetch = async () => ({
      graph: await this.#downloads.graphs(predictor, model.round),
      constants,
      index,
    });
    await models.keep(connection.id, kept, fetch);
    this.#model = model;
    await hooks.onModel(model);
  }
}

async function unlessOutdated(work: Promise<unknown> | undefined): Promise<void> {
  try {
    await work;
  } catch (error) {
    if (!(error instanceof Outdated)) throw error;
  }
}
