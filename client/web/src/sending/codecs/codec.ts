/** What the codecs have in common. docs/protocol.md gives the bytes of each. */

/** An encoded vector. The decoded one is proportional to `scales`. */
export interface Encoded {
  readonly scales: Float32Array;
  readonly body: Uint8Array;
}

/** Turns a vector into bytes, whose number follows from its size alone. */
export interface Codec {
  /** How many scales, and how many bytes of body, a vector of this size takes. */
  layout(size: number): [scales: number, bytes: number];
  encode(vector: Float32Array, seed: bigint): Encoded;
  decode(encoded: Encoded, size: number): Float32Array;
}

/** No compression: the float32 values as they are. */
export const exact: Codec = {
  layout: (size) => [size, 0],
  encode: (vector) => ({ scales: vector, body: new Uint8Array(0) }),
  decode: ({ scales }) => scales,
};

/** A view of an array's bytes, which are little-endian wherever onnxruntime-web runs. */
export function bytesOf({ buffer, byteOffset, byteLength }: ArrayBufferView): Uint8Array {
  return new Uint8Array(buffer, byteOffset, byteLength);
}
