/** onnxruntime-web's WebAssembly. We download it, since ORT never recovers if its own download fails. */

import * as ort from "#ort";
import { FedortError } from "../core/errors.ts";

ort.env.wasm.numThreads = 1; // more would need a cross-origin isolated page, and would change the sums' order

let address: string | undefined; // under Node there is none, and ORT reads its own file

/** Say where the WebAssembly is. Call this before any graph is loaded. */
export function locateWasm(wasm: string): void {
  address = wasm;
}

/** Hand ORT its WebAssembly, unless it has it. After a failure, this can be called again. */
export async function fetchWasm(signal?: AbortSignal): Promise<void> {
  if (!address || ort.env.wasm.wasmBinary) return;
  try {
    const response = await fetch(address, { signal });
    if (!response.ok) throw new Error(`the answer was ${response.status}`);
    ort.env.wasm.wasmBinary = await response.arrayBuffer();
  } catch (cause) {
    signal?.throwIfAborted();
    const why = cause instanceof Error ? cause.message : cause;
    throw new FedortError(`${address} cannot be downloaded (${why}); the option wasm says where it is`, {
      cause,
    });
  }
}
