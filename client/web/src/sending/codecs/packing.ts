/** Packs named vectors into one run of bytes. */

import { concatBytes } from "@noble/hashes/utils.js";
import { Declined, FedortError } from "../../core/errors.ts";
import type { Compression } from "../../core/task.ts";
import { scale } from "../privacy/clipping.ts";
import { bytesOf, type Codec, type Encoded, exact } from "./codec.ts";
import { half } from "./half.ts";
import { int8 } from "./int8.ts";
import { topK } from "./top-k.ts";

type Vectors = Readonly<Record<string, Float32Array>>;

/** A vector that travels. Its first `changes` values go through the codec, and the rest stay float32. */
export interface Channel {
  readonly name: string;
  readonly size: number;
  readonly changes?: number;
}

/** One channel's part of the bytes. */
interface Parts extends Encoded {
  readonly rest: Float32Array;
}

/** The byte layout of named vectors under a codec. */
export class Packing {
  readonly channels: readonly Channel[];
  readonly names: string[];
  readonly byteLength: number;
  readonly #codec: Codec;

  constructor({ kind, fraction }: Pick<Compression, "kind" | "fraction">, channels: readonly Channel[]) {
    this.channels = channels;
    this.names = channels.map(({ name }) => name);
    this.#codec = { none: exact, fp16: half, int8, "top-k": topK(fraction) }[kind];
    this.byteLength = channels.flatMap((channel) => this.#lengths(channel)).reduce((sum, n) => sum + n, 0);
  }

  /** The vectors in the order in which they travel. Throws unless each has its size. */
  ordered(vectors: Vectors): Float32Array[] {
    return this.channels.map((channel) => sized(vectors, channel));
  }

  /** `seedFor` gives the seed of a vector's random rounding. */
  pack(vectors: Vectors, seedFor: (name: string) => bigint): Uint8Array {
    return joined(
      this.channels.map((channel) => {
        const [vector, { name, changes = 0 }] = [sized(vectors, channel), channel];
        const encoded = this.#codecOf(channel).encode(vector.subarray(0, changes), seedFor(name));
        return { ...encoded, rest: vector.subarray(changes) };
      }),
    );
  }

  unpack(content: Uint8Array): Record<string, Float32Array> {
    const decoded = this.#split(content).map(([channel, parts]) => {
      const [vector, { name, changes = 0 }] = [new Float32Array(channel.size), channel];
      vector.set(this.#codecOf(channel).decode(parts, changes));
      vector.set(parts.rest, changes);
      return [name, vector] as const;
    });
    return Object.fromEntries(decoded);
  }

  /** The bytes of the same vectors times a factor, without rounding them to the codec's levels again. */
  scaled(content: Uint8Array, factor: number): Uint8Array {
    const parts = this.#split(content).map(([, own]) => own);
    for (const floats of parts.flatMap(({ scales, rest }) => [scales, rest])) scale(floats, factor);
    return joined(parts);
  }

  #codecOf({ changes }: Channel): Codec {
    return changes === undefined ? exact : this.#codec;
  }

  /** The bytes that a channel's scales, body and rest take. */
  #lengths(channel: Channel): [number, number, number] {
    const { size, changes = 0 } = channel;
    const [scales, body] = this.#codecOf(channel).layout(changes);
    return [4 * scales, body, 4 * (size - changes)];
  }

  #split(content: Uint8Array): [Channel, Parts][] {
    if (content.length !== this.byteLength) {
      throw new FedortError(
        `the vectors have ${content.length} bytes, and their layout has ${this.byteLength}`,
      );
    }
    let offset = 0;
    const take = (length: number): Uint8Array => {
      offset += length;
      return content.subarray(offset - length, offset);
    };
    const floats = (length: number) => new Float32Array(new Uint8Array(take(length)).buffer); // a copy is aligned
    return this.channels.map((channel) => {
      const [scales, body, rest] = this.#lengths(channel);
      return [channel, { scales: floats(scales), body: take(body), rest: floats(rest) }];
    });
  }
}

/** The bytes that a downloaded vector must have, if its first `changes` values are in a Blob's `encoding`. */
export function encodedSize(encoding: string, size: number, changes: number): number {
  return download(encoding, size, changes).byteLength;
}

/** The values of such a vector. */
export function decodeVector(
  content: Uint8Array,
  encoding: string,
  size: number,
  changes: number,
): Float32Array {
  const packing = download(encoding, size, changes);
  return sized(packing.unpack(content), { name: "weights", size });
}

function download(encoding: string, size: number, changes: number): Packing {
  if (encoding !== "" && encoding !== "fp16") {
    throw new Declined(
      `the server sent weights in a form that this client cannot read: ${JSON.stringify(encoding)}`,
    );
  }
  const channel = { name: "weights", size, changes: Math.min(size, changes) };
  return new Packing({ kind: encoding || "none", fraction: 1 }, [channel]);
}

function sized(vectors: Vectors, { name, size, changes = 0 }: Channel): Float32Array {
  const vector = vectors[name];
  if (vector?.length === size && size >= changes) return vector;
  throw new FedortError(`${name} has ${vector?.length ?? "no"} values, and needs ${Math.max(size, changes)}`);
}

function joined(parts: readonly Parts[]): Uint8Array {
  return concatBytes(...parts.flatMap(({ scales, body, rest }) => [bytesOf(scales), body, bytesOf(rest)]));
}
