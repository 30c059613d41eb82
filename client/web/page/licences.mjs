// The licences of the packages that esbuild has put into a bundle.

import { readdir, readFile, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("..", import.meta.url));

/** Write them to licences.txt in the folder `out`. */
export async function writeLicences(metafile, out) {
  const bundled = Object.keys(metafile.inputs).flatMap(
    (path) => /^[^:]*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? [],
  );
  const notices = await Promise.all([...new Set(bundled)].sort().map(notice));
  await writeFile(join(out, "licences.txt"), notices.join(`\n${"-".repeat(79)}\n\n`));
}

/** A package's name and licence, with the text that it ships, or else the one kept for it in page/licences. */
async function notice(path) {
  const folder = resolve(root, path);
  const { name, version, license } = JSON.parse(await readFile(join(folder, "package.json"), "utf8"));
  const own = (await readdir(folder)).find((file) => /^licen[cs]e/i.test(file));
  const owner = /\w+/.exec(name)[0]; // such as connectrpc, for @connectrpc/connect
  const text = own ? join(folder, own) : join(root, "page", "licences", `${owner}.txt`);
  return `${name} ${version} (${license})\n\n${await readFile(text, "utf8")}`;
}
