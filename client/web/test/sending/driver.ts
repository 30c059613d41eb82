/** Answers tests/web/test_sending.py: each line of input names a function below, and gives its arguments. */

import { createInterface } from "node:readline";
import { create } from "@bufbuild/protobuf";
import { Manifest, type Parameter, ParameterSplit, type Prediction } from "../../src/core/bundle.ts";
import * as tasks from "../../src/core/task.ts";
import type { Tensor } from "../../src/core/tensors.ts";
import { type LinkedProgram_Variable, PromptSchema } from "../../src/gen/federation_pb.ts";
import { type Formula, Tally, type TargetScale } from "../../src/metrics/index.ts";
import * as sending from "../../src/sending/index.ts";
import { gaussianDelta } from "../../src/sending/privacy/accounting.ts";
import { discreteGaussian } from "../../src/sending/privacy/noise.ts";
import { areNeighbours, design } from "../../src/sending/secure-aggregation/graph.ts";
import type { Prompt } from "../../src/sending/secure-aggregation/masker.ts";
import { decodeJob } from "../../src/wire/job.ts";

interface Setting {
  readonly task: string;
  readonly parameters: Parameter[];
  readonly variables: LinkedProgram_Variable[];
}

function stagesOf({ task, parameters, variables }: Setting): sending.Stages {
  return new sending.Stages(tasks.decodeTask(task), new ParameterSplit(new Manifest(parameters)), variables);
}

/** A device that is sending, whose calls to the server are answered by the test. */
class Device {
  #tell: (call: object) => void = () => {};
  #resume: (prompt?: Prompt) => void;

  constructor(setting: Setting, update: sending.Update) {
    let content: Uint8Array = new Uint8Array(0);
    const ask = (call: object) =>
      new Promise<Prompt | undefined>((resolve) => {
        this.#resume = resolve;
        this.#tell(call);
      }).then((prompt) => ({ refusal: "", prompt: prompt && create(PromptSchema, prompt) }));
    const link: sending.Link = {
      upload: async (uploaded) => {
        content = uploaded;
      },
      report: (result) => ask({ ...result, content }),
      exchange: ask,
    };
    const sender = new sending.Demands().sender(
      link,
      tasks.decodeTask(setting.task),
      stagesOf(setting).packing,
    );
    this.#resume = () =>
      sender.send(update).then(
        () => this.#tell({ end: "sent" }),
        (error) => this.#tell({ end: String(error), failure: error.failure }),
      );
  }

  /** Answer its last call, and give its next. */
  next(prompt?: Prompt): Promise<object> {
    return new Promise((resolve) => {
      this.#tell = resolve;
      this.#resume(prompt);
    });
  }
}

const devices = new Map<string, Device>();

function begin(id: string, setting: Setting, update: sending.Update): Promise<object> {
  const device = new Device(setting, update);
  devices.set(id, device);
  return device.next();
}

const functions = {
  begin,
  next: (id: string, prompt?: Prompt) => devices.get(id)?.next(prompt),
  decodeVector: sending.decodeVector,
  gaussianDelta,

  outgoing: (setting: Setting, id: string, trained: sending.Trained, state: Record<string, Float32Array>) =>
    stagesOf(setting).outgoing(id, trained, state),

  beginMeasured(id: string, setting: Setting, sums: [string, string][] | Float64Array) {
    const exact = ([above, below]: [string, string]) => ({
      numerator: BigInt(above),
      denominator: BigInt(below),
    });
    const task = tasks.decodeTask(setting.task);
    return begin(id, setting, sending.measurementUpdate(task, Array.isArray(sums) ? sums.map(exact) : sums));
  },

  derived(json: string, id: string, examples: number) {
    const task = tasks.forClient(tasks.decodeTask(json), id);
    const flags = [tasks.keepsState(task), tasks.drawsNoise(task), tasks.isPrivate(task)];
    const lengths = [tasks.stepCount(task.local, examples), tasks.examplesSeen(task.local, examples)];
    return [task.seed, tasks.version(task), ...flags, ...lengths];
  },

  graph(size: number, maxDropout: number, maxColluding: number, seat: number) {
    const graph = design(size, maxDropout, maxColluding);
    const seats = Array.from({ length: size + 2 }, (_, other) => other);
    return { ...graph, neighbours: seats.filter((other) => areNeighbours(graph, seat, other)) };
  },

  discrete: (deviation: number, count: number) =>
    new Float64Array(count).map(() => discreteGaussian(deviation)),

  /** How many of the tasks a device accepts, one after another. */
  accepts(options: sending.DemandOptions, job: string, given: string[]) {
    const demands = new sending.Demands(options);
    let spent = sending.NOTHING_SPENT;
    for (const [at, task] of given.entries()) {
      try {
        spent = demands.checkTask(tasks.decodeTask(task), decodeJob(job), spent);
      } catch {
        return at;
      }
    }
    return given.length;
  },

  async tally(
    what: Prediction,
    task: string,
    batches: [Tensor<Float32Array>, Tensor][],
    schema: TargetScale,
  ) {
    const fed: Tensor[][] = [];
    const formulas: Formula[] = [
      async (...given) => fed.push(given),
      async () => (fed.length === 1 ? Number.NaN : 0.5),
    ];
    const tally = new Tally(what, tasks.decodeTask(task).wanted as tasks.Wanted, formulas);
    for (const [scores, targets] of batches) await tally.add(scores, targets, schema);
    return { vector: tally.vector, fed };
  },
};

// An array travels as its NumPy type and its bytes in base64.
const TYPES = { float32: Float32Array, float64: Float64Array, int64: BigInt64Array, uint8: Uint8Array };

function revive(_: string, value: { dtype?: keyof typeof TYPES; base64: string } | null): unknown {
  if (!value?.dtype) return value ?? undefined;
  return new TYPES[value.dtype](Uint8Array.from(Buffer.from(value.base64, "base64")).buffer);
}

function replace(_: string, value: unknown): unknown {
  if (!ArrayBuffer.isView(value)) return typeof value === "bigint" ? String(value) : value;
  const [dtype] = Object.entries(TYPES).find(([, type]) => value instanceof type) ?? [];
  return { dtype, base64: Buffer.from(value.buffer, value.byteOffset, value.byteLength).toString("base64") };
}

for await (const line of createInterface(process.stdin)) {
  const [name, ...given]: [keyof typeof functions] = JSON.parse(line, revive);
  try {
    console.log(JSON.stringify({ result: await Reflect.apply(functions[name], undefined, given) }, replace));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
