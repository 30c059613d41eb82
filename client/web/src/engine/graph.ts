/** An ONNX graph that is loaded in onnxruntime-web. */

import * as ort from "#ort";
import { CONSTANTS, type Manifest, type Signature } from "../core/bundle.ts";
import { FedortError } from "../core/errors.ts";
import { type Dataset, sizeOf, type Tensor } from "../core/tensors.ts";
import { fetchWasm } from "./wasm.ts";

export type Value = ort.Tensor;
export type Values = Record<string, Value>;

export const RANDOM_KEY = "fedort/random_key";

/** ORT could not load or run a graph. */
export class EngineError extends FedortError {}

export class Graph {
  readonly #session: ort.InferenceSession;

  private constructor(session: ort.InferenceSession) {
    this.#session = session;
  }

  static async load(model: Uint8Array, constants?: Uint8Array, optimize = true): Promise<Graph> {
    await fetchWasm();
    const session = ort.InferenceSession.create(model, {
      executionProviders: ["wasm"],
      graphOptimizationLevel: optimize ? "all" : "disabled",
      externalData: constants?.length ? [{ path: CONSTANTS, data: constants }] : [],
      logSeverityLevel: 4, // its errors are thrown too
    });
    return new Graph(await session.catch(failureTo("load")));
  }

  get inputs(): readonly string[] {
    return this.#session.inputNames;
  }

  get outputs(): readonly string[] {
    return this.#session.outputNames;
  }

  /** Run it, taking each input from the first of the sources that has it. */
  async run(sources: readonly Values[], outputs = this.outputs): Promise<Values> {
    const feeds: Values = {};
    for (const name of this.inputs) {
      const value = sources.find((source) => Object.hasOwn(source, name))?.[name];
      if (!value) throw new EngineError(`the server's graph has an input that this fedort lacks: ${name}`);
      feeds[name] = value;
    }
    return this.#session.run(feeds, outputs).catch(failureTo("run"));
  }

  release(): Promise<void> {
    return this.#session.release();
  }
}

export function floats(values: Float32Array, shape: readonly number[]): Value {
  return new ort.Tensor("float32", values, shape);
}

/** A tensor in a type that NumPy and ORT name alike. */
export function typed({ values, shape }: Tensor, dtype: string): Value {
  return new ort.Tensor(dtype as Value["type"], values, shape);
}

/** A view of each parameter within a flat vector. */
export function parameterValues(manifest: Manifest, weights: Float32Array): Values {
  manifest.checkVector(weights);
  return Object.fromEntries(
    manifest.parameters.map(({ name, shape, offset }) => [
      name,
      floats(weights.subarray(offset, offset + sizeOf(shape)), shape),
    ]),
  );
}

/** A batch's arrays, and the 64-bit key that decides its dropout and noise. */
export function batchValues(batch: Dataset, signature: Signature, key: bigint): Values {
  const halves = Int32Array.from([key, key >> 32n], (half) => Number(BigInt.asIntN(32, half)));
  const values: Values = { [RANDOM_KEY]: new ort.Tensor("int32", halves) };
  for (const { name, dtype } of signature) {
    const tensor = batch[name];
    if (tensor) values[name] = typed(tensor, dtype);
  }
  return values;
}

/** An output's values. */
export function numbers(outputs: Values, name: string): number[] {
  return Array.from((outputs[name]?.data ?? []) as ArrayLike<number | bigint>, Number);
}

/** An output whose type is float32. */
export function floatTensor(outputs: Values, name: string): Tensor<Float32Array> {
  const value = outputs[name];
  if (value?.data instanceof Float32Array) return { values: value.data, shape: value.dims };
  throw new EngineError(`the server's graph gives no float32 values for ${name}`);
}

function failureTo(what: string): (cause: unknown) => never {
  return (cause) => {
    const said = cause instanceof Error ? cause.message : `error ${cause}, perhaps for lack of memory`;
    throw new EngineError(`onnxruntime-web cannot ${what} the model: ${said}`, { cause });
  };
}
