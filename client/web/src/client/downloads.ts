/** Downloads the vectors and graphs that a lease or a model names. */

import { fromBinary } from "@bufbuild/protobuf";
import { xxhash128 } from "hash-wasm";
import type { ParameterSplit } from "../core/bundle.ts";
import { Declined, FedortError } from "../core/errors.ts";
import { sizeOfVariable } from "../engine/module.ts";
import * as pb from "../gen/federation_pb.ts";
import { decodeVector, encodedSize } from "../sending/index.ts";
import type { State } from "../store/kept.ts";
import { checkSize } from "./bundles.ts";
import type { Context } from "./context.ts";

export type Offer = pb.Lease | pb.Model;

/** What a client starts from. */
export interface Given {
  /** The whole model, with this client's personal parameters. */
  readonly weights: Float32Array;
  /** What its program reads of the server's, by key. */
  readonly variables: State;
}

/** Holds the last of each by digest, so that none is fetched twice. */
export class Downloads {
  readonly #context: Context;
  readonly #vectors = new Map<string, { readonly digest: string; readonly values: Float32Array }>();
  #program: { readonly digest: string; readonly program: pb.LinkedProgram } | undefined;

  constructor(context: Context) {
    this.#context = context;
  }

  async given(
    offer: Offer,
    round: number,
    split: ParameterSplit,
    state: State,
    read: readonly pb.LinkedProgram_Variable[] = [],
  ): Promise<Given> {
    const extra = (key: string, size: number) => this.#vector(key, offer.extras[key], size, size, round);
    const shared = await this.weights(offer.weights, round, split);
    const personal = split.personal.parameters.length
      ? (state.personal ?? (await extra("personal", split.personal.size)))
      : new Float32Array(0);
    const variables: State = {};
    for (const variable of read)
      variables[variable.key] = await extra(variable.key, sizeOfVariable(variable));
    return { weights: split.together(shared, personal), variables };
  }

  /** The shared weights. */
  weights(blob: pb.Blob | undefined, round: number, { shared }: ParameterSplit): Promise<Float32Array> {
    return this.#vector("weights", blob, shared.size, shared.trainableSize, round);
  }

  async program({ extras: { linked } }: pb.Lease, round: number): Promise<pb.LinkedProgram> {
    if (!linked)
      throw new Declined("the server sends no linked program, which this client needs; upgrade it");
    if (this.#program?.digest !== linked.digest) {
      const program = decodeProgram(await this.graphs(linked, round));
      const values = program.variables.reduce((size, variable) => size + sizeOfVariable(variable), 0);
      checkSize("variables", 4 * values, this.#context.settings.maxBytes);
      this.#program = { digest: linked.digest, program };
    }
    return this.#program.program;
  }

  graphs(blob: pb.Blob, round: number): Promise<Uint8Array> {
    checkSize("graphs", blob.size, this.#context.settings.maxBytes);
    return this.#bytes(blob, round);
  }

  async #vector(name: string, blob: pb.Blob | undefined, size: number, changes: number, round: number) {
    if (!blob || Number(blob.size) !== encodedSize(blob.encoding, size, changes)) {
      throw new FedortError("the server's weights are for another manifest than the bundle that it sent");
    }
    let held = this.#vectors.get(name);
    if (held?.digest !== blob.digest) {
      const values = decodeVector(await this.#bytes(blob, round), blob.encoding, size, changes);
      held = { digest: blob.digest, values };
      this.#vectors.set(name, held);
    }
    return held.values;
  }

  #bytes(blob: pb.Blob, round: number): Promise<Uint8Array> {
    const { connection, control } = this.#context;
    return connection.download(blob, xxhash128, control.transfer("downloading", round));
  }
}

function decodeProgram(content: Uint8Array): pb.LinkedProgram {
  try {
    return fromBinary(pb.LinkedProgramSchema, content);
  } catch (cause) {
    throw new FedortError(`the server's program is refused: ${cause}`, { cause });
  }
}
