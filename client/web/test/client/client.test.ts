import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { Client, type ClientOptions } from "../../src/index.ts";

const state = await mkdtemp(join(tmpdir(), "fedort-"));
const outage = createServer((socket) => socket.on("data", () => socket.destroy())).listen(0, "127.0.0.1");
await once(outage, "listening");
after(() => rm(state, { recursive: true }).finally(() => outage.close()));

function client(options: ClientOptions): Client {
  return new Client(`http://127.0.0.1:${(outage.address() as AddressInfo).port}`, { state, ...options });
}

test("a bad option is refused by its name", () => {
  const cases: [object, RegExp][] = [
    [{ secure_only: true }, /option secure_only: there is no such option/],
    [{ data: "north.csv" }, /option data: it must be a file/],
    [{ wait: -1 }, /option wait/],
    [{ minCohort: 1 }, /minCohort/],
    [{ format: { separator: "?" } }, /separator/],
  ];
  for (const [options, message] of cases) assert.throws(() => client(options), { message });
});

test("a client says what it lacks", async () => {
  await assert.rejects(client({ id: "ada" }).run(), /needs the option data/);
  await assert.rejects(client({ data: [] }).run(), /needs an id or an invitation/);
  await assert.rejects(client({}).predict([]), /no model has come from the server yet/);
  await assert.rejects(client({ wait: 0 }).check(), /no answer from a server at http:\/\/127.0.0.1/);
});

test("a client stops in an outage, or at once, and can run again", async () => {
  const heard: unknown[] = [];
  const onProgress = (activity: unknown) => heard.push(activity) && own.stop();
  const own: Client = client({ id: "ada", data: [], onProgress });
  const running = own.run();
  await assert.rejects(own.run(), /running already/);
  await own.stop();
  assert.deepEqual([await running, heard.length], [false, 0]);
  assert.deepEqual([await own.run(), heard], [false, [{ stage: "waiting", on: "server" }]]);
});

test("a callback's error ends the run", async () => {
  const own = client({ id: "bob", data: [], onProgress: () => assert.fail("a slip") });
  await assert.rejects(own.run(), { name: "InputError", message: /onProgress function failed.*a slip/ });
});
