// Writes all that the server serves into one flat folder: node page/build.mjs OUT_FOLDER

import { copyFile, readdir, readFile, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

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

const bundled = Object.keys(metafile.inputs).flatMap(
  (path) => /^[^:]*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? [],
);
const notices = await Promise.all([...new Set(bundled)].sort().map(notice));
await writeFile(join(out, "licences.txt"), notices.join(`\n${"-".repeat(79)}\n\n`));

/** A package's name and licence, with the text that it ships, or else the one kept for it in page/licences. */
async function notice(path) {
  const folder = resolve(root, path);
  const { name, version, license } = JSON.parse(await readFile(join(folder, "package.json"), "utf8"));
  const own = (await readdir(folder)).find((file) => /^licen[cs]e/i.test(file));
  const owner = /\w+/.exec(name)[0]; // such as connectrpc, for @connectrpc/connect
  const text = own ? join(folder, own) : join(root, "page", "licences", `${owner}.txt`);
  return `${name} ${version} (${license})\n\n${await readFile(text, "utf8")}`;
}
