/** Runs the devices that a Python test describes on stdin, all at once, and prints what became of each. */

import { existsSync, readFileSync } from "node:fs";
import { basename } from "node:path";
import { json } from "node:stream/consumers";
import { type Activity, Client, type ClientOptions, type Model, type Source } from "../../src/index.ts";

/** A CSV file's path, or arrays by name. */
type Data = string | Record<string, { values: number[]; shape: number[] }>;

interface Described extends Omit<ClientOptions, "data" | "test" | "approve"> {
  server: string;
  calls: ("check" | "run" | "predict")[];
  data?: Data;
  test?: Data;
  query?: Data;
  approve?: boolean;
  /** The data comes from a function, which has none for so many calls. */
  dryCalls?: number;
  /** The data comes from a function, which blocks the thread until this file exists. */
  blockUntil?: string;
}

function source(data: Data): Source {
  if (typeof data === "string") return new File([readFileSync(data)], basename(data));
  const typed = Object.entries(data).map(([name, { values, shape }]) => [
    name,
    { values: Float64Array.from(values), shape },
  ]);
  return Object.fromEntries(typed);
}

async function drive(described: Described): Promise<object> {
  const { server, calls, data, test, query, approve, dryCalls, blockUntil, ...rest } = described;
  const [events, models, asked]: [Activity[], Model[], string[]] = [[], [], []];
  const outcome: Record<string, unknown> = { events, models, asked };
  let dry = dryCalls ?? 0;
  const give = (): Source | null => {
    while (blockUntil && !existsSync(blockUntil))
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
    return dry-- > 0 || !data ? null : source(data);
  };
  try {
    const client = new Client(server, {
      ...rest,
      data: dryCalls || blockUntil ? give : data === undefined ? undefined : source(data),
      test: test === undefined ? undefined : source(test),
      approve: approve === undefined ? undefined : (job) => asked.push(job.strategy) > 0 && approve,
      onModel: rest.keepModel ? (model) => models.push(model) : undefined,
      onProgress: (activity) => {
        events.push(activity);
      },
    });
    for (const call of calls) {
      outcome[call] = await (call === "predict" ? client.predict(source(query ?? {})) : client[call]());
    }
    await client.close();
  } catch (error) {
    outcome.error = String(error);
  }
  return outcome;
}

const outcomes = await Promise.all(((await json(process.stdin)) as Described[]).map(drive));
console.log(JSON.stringify(outcomes, (_, value) => (value instanceof Float32Array ? [...value] : value)));
