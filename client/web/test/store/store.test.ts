import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { appendFile, mkdtemp, readdir, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import { create } from "@bufbuild/protobuf";
import { SentUpdate } from "../../src/client/sent.ts";
import { decodeTask } from "../../src/core/task.ts";
import { LeaseSchema } from "../../src/gen/federation_pb.ts";
import { Folder } from "../../src/store/folder.ts";
import { KeptStates } from "../../src/store/kept.ts";

const NEVER = new AbortController().signal;

async function folder(context: TestContext): Promise<[Folder, string]> {
  const path = await mkdtemp(join(tmpdir(), "fedort-"));
  context.after(() => rm(path, { recursive: true }));
  return [new Folder(path), path];
}

test("a damaged file is refused by its name", async (context) => {
  const [store, path] = await folder(context);
  await store.set("a/b", Float32Array.of(1));
  assert.deepEqual(await store.get("a/b"), Float32Array.of(1));
  await appendFile(join(path, "a+b"), "!");
  await assert.rejects(store.get("a/b"), /a\+b: the file is damaged/);
});

test("a lock waits for a live holder, and is taken from a dead one", async (context) => {
  const [store, path] = await folder(context);
  await writeFile(join(path, "locks+ada"), `${spawnSync(process.execPath, ["-e", ""]).pid} ended`);
  const first = await store.lock("ada", NEVER, assert.fail);
  const giveUp = new AbortController();
  await assert.rejects(
    store.lock("ada", giveUp.signal, () => giveUp.abort(new Error("stopped"))),
    /stopped/,
  );
  let hasWaited = false;
  const second = await store.lock("ada", NEVER, () => {
    if (!hasWaited) void first.release();
    hasWaited = true;
  });
  await second.release();
  assert.deepEqual([hasWaited, await readdir(path)], [true, []]);
});

test("a device starts from the state that counted, and goes back with its server", async (context) => {
  const [[store], warnings] = [await folder(context), [] as string[]];
  const kept = new KeptStates(store, "run/", (message) => warnings.push(message));
  const state = (round: number) => ({ own: Float32Array.of(round) });
  await kept.write(1, state(1), 0, 2);
  assert.deepEqual(await kept.read(0, 2), {}); // round 1 did not count
  for (const round of [2, 3, 4, 5]) await kept.write(round, state(round), round === 2 ? 0 : round - 1, 2);
  assert.deepEqual((await store.keys("run/")).sort(), ["run/kept/3", "run/kept/4", "run/kept/5"]);
  assert.deepEqual([await kept.read(4, 5), await kept.read(5, 6), warnings], [state(4), state(5), []]);

  assert.deepEqual([await kept.read(3, 4), await kept.read(2, 3)], [state(3), state(5)]);
  assert.match(warnings.join(), /goes back with it.*keeps what it had learned by round 5/);
  await assert.rejects(kept.read(7, 8), /state of round 7 is missing/);
  assert.deepEqual(await new KeptStates(store, "other/", (message) => warnings.push(message)).read(3, 4), {});
  assert.match(warnings.at(-1) ?? "", /starts afresh/);
});

test("noise is drawn once for a round, even if its update is lost", async (context) => {
  const [store] = await folder(context);
  const [sent, lease] = [new SentUpdate(store, "run/"), create(LeaseSchema, { weights: { digest: "w" } })];
  const task = (round: number, noise = 1) =>
    decodeTask(JSON.stringify({ kind: "train", round, seed: 0, local: {}, clipping: { norm: 1, noise } }));
  let draws = 0;
  const draw = async () => ({ scalars: {}, packed: Uint8Array.of(++draws), statistics: [] });
  assert.deepEqual(await sent.once(lease, task(2), draw), await sent.once(lease, task(2), draw));
  await assert.rejects(sent.once(lease, task(2, 0.5), draw), /already drawn its noise for round 2/);
  await sent.forget();
  for (const round of [1, 2]) await assert.rejects(sent.once(lease, task(round), draw), /--write-off 2/);
  assert.deepEqual((await sent.once(lease, task(3), draw)).packed, Uint8Array.of(2));
});
