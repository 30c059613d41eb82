/** A bundle's index, bundle.json: a model's parameters and inputs. docs/formats.md describes the files. */

import { InputError } from "./errors.ts";
import { sizeOf } from "./tensors.ts";

/** A weight is trained by its gradient. A statistic (BatchNorm's mean or variance) is measured from the data. */
export type Role = "weight" | "statistic";

/** One tensor of a model, and its offset in the flat vector. */
export interface Parameter {
  readonly name: string;
  readonly shape: readonly number[];
  readonly offset: number;
  readonly role: Role;
}

/** One named array of the data: a model input or a target. Keys that have their default are left out. */
export interface Field {
  readonly name: string;
  /** As NumPy names it. */
  readonly dtype: string;
  /** Of one example, with null where any size will do. */
  readonly shape: readonly (number | null)[];
  readonly target?: boolean;
  /** The values allowed, for class labels, table rows and probabilities. */
  readonly low?: number;
  readonly high?: number;
  /** A label that may lie outside that range. */
  readonly ignored?: number;
  /** Whether it is a time, and then 1 if the event happened or 0 if that is censored. */
  readonly survival?: boolean;
  /** Whether each position is judged by the next one's label, as in a language model. */
  readonly shifted?: boolean;
}

export type Signature = readonly Field[];

/** What a model predicts: one of `count` classes, any of `count` labels, `count` values, a risk, or tokens. */
export interface Prediction {
  readonly kind: "classes" | "labels" | "values" | "risk" | "tokens";
  readonly count: number;
  readonly loss: string;
  readonly output: string;
  readonly target: string;
  /** Of the scores, along which they have the `count`. */
  readonly axis?: number;
  /** Whether an example has many, as in a mask or a line of text. */
  readonly is_dense?: boolean;
  /** What turns the scores into the model's output, such as a Sigmoid. */
  readonly through?: string;
}

/** The keys of bundle.json that a device uses. */
export interface Index {
  readonly format?: number;
  readonly manifest: { readonly parameters: readonly Parameter[] };
  readonly signature: Signature;
  /** The experiment's [model] table. */
  readonly settings?: {
    readonly loss?: readonly { readonly kind?: string; readonly class_weights?: readonly number[] | null }[];
  };
  /** False where ORT's graph optimizer was seen to break this model. */
  readonly optimize?: boolean;
  /** 2 where a BatchNorm would normalize a single value of each channel. */
  readonly smallest_batch?: number;
  /** Whether the loss of a batch is no mean over its examples. */
  readonly couples_examples?: boolean;
  readonly prediction?: Prediction | null;
  /** Why a bundle from release 1 has no portable graph. */
  readonly not_portable?: string;
  /** Each file's SHA-256. */
  readonly files: Readonly<Record<string, string>>;
}

/** A bundle as a device holds it: the index, and the files that every graph or an evaluation needs. */
export interface Bundle {
  readonly index: Index;
  readonly manifest: Manifest;
  /** Frozen weights, which are the graphs' external data. */
  readonly constants: Uint8Array;
  readonly evalGraph: Uint8Array;
}

export const CONSTANTS = "constants.bin";

/** The layout of a model's flat vector. Weights come first, so each role is one slice. */
export class Manifest {
  readonly parameters: readonly Parameter[];
  readonly size: number;
  readonly trainableSize: number;

  /** Lay the parameters out one after another. */
  constructor(entries: readonly Omit<Parameter, "offset">[]) {
    const parameters: Parameter[] = [];
    let offset = 0;
    const pack = (role: Role): number => {
      for (const { name, shape } of entries.filter((entry) => entry.role === role)) {
        parameters.push({ name, shape, offset, role });
        offset += sizeOf(shape);
      }
      return offset;
    };
    this.trainableSize = pack("weight");
    this.size = pack("statistic");
    this.parameters = parameters;
  }

  checkVector(vector: Float32Array): void {
    if (vector.length !== this.size) {
      throw new InputError(`the model is a flat vector of ${this.size} values, not of ${vector.length}`);
    }
  }
}

/** Splits a model into shared parameters, which travel, and personal ones, which stay on the device. */
export class ParameterSplit {
  readonly whole: Manifest;
  readonly shared: Manifest;
  readonly personal: Manifest;

  constructor(whole: Manifest, personal: readonly string[] = []) {
    const names = new Set(personal);
    this.whole = whole;
    this.shared = new Manifest(whole.parameters.filter(({ name }) => !names.has(name)));
    this.personal = new Manifest(whole.parameters.filter(({ name }) => names.has(name)));
  }

  /** The shared and the personal values. With nothing personal, the first is `vector` itself. */
  apart(vector: Float32Array): [shared: Float32Array, personal: Float32Array] {
    this.whole.checkVector(vector);
    if (this.personal.parameters.length === 0) return [vector, new Float32Array(0)];
    const gather = (part: Manifest): Float32Array => {
      const values = new Float32Array(part.size);
      for (const [own, inWhole, size] of this.#places(part)) {
        values.set(vector.subarray(inWhole, inWhole + size), own);
      }
      return values;
    };
    return [gather(this.shared), gather(this.personal)];
  }

  /** The whole model's vector. With nothing personal, that is `shared` itself. */
  together(shared: Float32Array, personal: Float32Array): Float32Array {
    this.shared.checkVector(shared);
    if (this.personal.parameters.length === 0) return shared;
    this.personal.checkVector(personal);
    const vector = new Float32Array(this.whole.size);
    const scatter = (part: Manifest, values: Float32Array): void => {
      for (const [own, inWhole, size] of this.#places(part)) {
        vector.set(values.subarray(own, own + size), inWhole);
      }
    };
    scatter(this.shared, shared);
    scatter(this.personal, personal);
    return vector;
  }

  /** For each parameter of a part: its offset there, its offset in the whole, and its size. */
  *#places(part: Manifest): Generator<[number, number, number]> {
    const offsets = new Map(part.parameters.map(({ name, offset }) => [name, offset]));
    for (const { name, offset, shape } of this.whole.parameters) {
      const own = offsets.get(name);
      if (own !== undefined) yield [own, offset, sizeOf(shape)];
    }
  }
}
