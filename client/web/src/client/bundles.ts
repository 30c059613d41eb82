/** Fetches a bundle, through the cache, and checks it, since a device does not trust its server. */

import { sha256 } from "hash-wasm";
import * as v from "valibot";
import { type Bundle, CONSTANTS, type Index, Manifest } from "../core/bundle.ts";
import { Declined, FedortError } from "../core/errors.ts";
import { fetchWasm } from "../engine/wasm.ts";
import type { Blob, Description } from "../gen/federation_pb.ts";
import { nameFor, prune } from "../store/store.ts";
import { printable } from "../wire/protocol.ts";
import type { Context } from "./context.ts";

export const INDEX = "bundle.json";
const FORMAT = 2;
const WASM_TRIES = 4;
const EVAL_GRAPHS = ["cpu_eval_model.onnx", "eval_model.onnx"]; // the first is the quicker, where there is one

const Size = v.pipe(v.number(), v.safeInteger(), v.minValue(0));
const Parameter = v.object({
  name: v.string(),
  shape: v.array(Size),
  offset: Size,
  role: v.picklist(["weight", "statistic"]),
});
const Keys = v.looseObject({
  format: v.optional(v.pipe(v.number(), v.maxValue(FORMAT))),
  manifest: v.object({ parameters: v.array(Parameter) }),
  signature: v.array(
    v.looseObject({ name: v.string(), dtype: v.string(), shape: v.array(v.nullable(Size)) }),
  ),
  files: v.record(v.string(), v.string()),
});

/** Decline a part of the model that is larger than `maxBytes`. */
export function checkSize(what: string, size: number | bigint, maxBytes: number): void {
  if (size <= maxBytes) return;
  const [needed, most] = [size, maxBytes].map((bytes) => bytes.toLocaleString("en"));
  throw new Declined(`the model's ${what} would take ${needed} bytes, and this client's maxBytes is ${most}`);
}

/** The server's bundle, downloading only the files that the cache lacks. */
export async function fetchBundle(
  { files }: Description,
  { connection, control, store, settings: { maxBytes } }: Context,
): Promise<Bundle> {
  const cache = `bundles/${nameFor(connection.address)}/`;
  const keyOf = (blob: Blob): string => cache + nameFor(blob.digest);
  const blobOf = (...names: string[]): Blob => {
    const blob = names.map((name) => files[name]).find(Boolean);
    if (!blob) throw new FedortError(`the server's bundle is refused: it has no ${names.at(-1)}`);
    return blob;
  };
  async function fetch(blob: Blob): Promise<Uint8Array> {
    const cached = await store.get<Uint8Array>(keyOf(blob)).catch(() => undefined); // a damaged one is replaced
    if (cached && (await sha256(cached)) === blob.digest) return cached;
    const content = await connection.download(blob, sha256, control.transfer("downloading", 0));
    await store.set(keyOf(blob), content);
    return content;
  }

  const blobs = [blobOf(INDEX), blobOf(CONSTANTS), blobOf(...EVAL_GRAPHS)] as const;
  checkSize("files", blobs[0].size + blobs[1].size + blobs[2].size, maxBytes);
  await prune(store, cache, blobs.map(keyOf));
  const index = decodeIndex(await fetch(blobs[0]));
  if (index.not_portable) {
    throw new Declined(
      `the bundle needs Python's training engine: ${printable(index.not_portable)}. ` +
        "Prepare it again with this fedort, and a browser can train it",
    );
  }
  const manifest = new Manifest(index.manifest.parameters);
  if (JSON.stringify(manifest.parameters) !== JSON.stringify(index.manifest.parameters)) {
    throw new FedortError("the server's bundle is refused: its manifest is inconsistent");
  }
  checkSize("weights", 4 * manifest.size, maxBytes);
  return { index, manifest, constants: await fetch(blobs[1]), evalGraph: await fetch(blobs[2]) };
}

/** Download what runs the bundle's graphs, through outages of the server. */
export async function fetchEngine({ connection, control }: Context): Promise<void> {
  for (let tries = 1; tries < WASM_TRIES; tries++) {
    try {
      return await fetchWasm(control.signal);
    } catch {
      await control.pause(0.1 * 2 ** tries);
      await connection.describe(); // which waits out an outage, so that it costs only one try
    }
  }
  await fetchWasm(control.signal);
}

function decodeIndex(content: Uint8Array): Index {
  const result = v.safeParse(v.pipe(v.string(), v.parseJson(), Keys), new TextDecoder().decode(content));
  if (result.success) return result.output;
  const [issue] = result.issues;
  const cause = printable(`${v.getDotPath(issue) ?? INDEX}: ${issue.message}`);
  throw new Declined(`the server has a bundle that this fedort cannot read (${cause}); upgrade it`);
}
