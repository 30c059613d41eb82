/** Builds the library's scripts into dist/, or into the folder given. */

import { copyFile, rm } from "node:fs/promises";
import { join, resolve } from "node:path";
import { build } from "esbuild";
import { writeLicences } from "./page/licences.mjs";

const WASM = "ort-wasm-simd-threaded.wasm";
const outdir = resolve(process.argv[2] ?? join(import.meta.dirname, "dist"));
const common = { absWorkingDir: import.meta.dirname, outdir, bundle: true, format: "esm", target: "es2022" };

if (!process.argv[2]) await rm(outdir, { recursive: true, force: true });
const entryPoints = { browser: "src/index.ts", worker: "src/worker.ts" };
const { metafile } = await build({ ...common, entryPoints, minify: true, metafile: true });
await writeLicences(metafile, outdir);
await build({
  ...common,
  entryPoints: { node: "src/index.ts", "node-heart": "src/platform/node-heart.ts" },
  platform: "node",
  external: Object.keys((await import("./package.json", { with: { type: "json" } })).default.dependencies),
});
await copyFile(new URL(import.meta.resolve(`onnxruntime-web/${WASM}`)), join(outdir, WASM));
