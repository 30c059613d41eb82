// Writes all that the server serves into one flat folder: node page/build.mjs OUT_FOLDER

import { copyFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";
import { writeLicences } from "./licences.mjs";

const WASM = "ort-wasm-simd-threaded.wasm"; // the build for the CPU, half the size of those with WebGPU
const root = fileURLToPath(new URL("..", import.meta.url));

if (process.argv.length !== 3) {
  console.error("usage: node page/build.mjs OUT_FOLDER");
  process.exit(2);
}
const out = resolve(process.argv[2]);

const { metafile } = await build({
  absWorkingDir: root,
  entryPoints: {
    index: "page/index.html",
    icon: "page/icon.svg",
    style: "page/style.css",
    page: "page/main.ts",
    worker: "src/worker.ts",
  },
  loader: { ".html": "copy", ".svg": "copy" },
  outdir: out,
  bundle: true,
  format: "esm",
  target: ["es2022", "chrome110", "firefox115", "safari16.4"],
  minify: true,
  metafile: true,
});
await copyFile(fileURLToPath(import.meta.resolve(`onnxruntime-web/${WASM}`)), join(out, WASM));
await writeLicences(metafile, out);
