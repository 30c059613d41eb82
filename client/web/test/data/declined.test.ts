/** What a tab declines or refuses although Python would read it. tests/web/test_data.py compares the rest. */

import assert from "node:assert/strict";
import { test } from "node:test";
import type { Signature } from "../../src/core/bundle.ts";
import {
  decodeFormat,
  decodeSchema,
  readData,
  readsAlike,
  type Schema,
  type Source,
} from "../../src/data/index.ts";
import { MAX_BYTES } from "../../src/data/tables/file.ts";

const SIGNATURE: Signature = [
  { name: "x", dtype: "float32", shape: [null] },
  { name: "target", dtype: "int64", shape: [], target: true, low: 0, high: 1 },
];
const SCHEMA: Schema = { features: ["a", "b"], target: ["y"] };
const TABLE = "a,b,y\n1,2,0\n";

for (const [json, message] of [
  ['{"tokenizer":"bundle","text":["a"]}', /data\.tokenizer/],
  ['{"augment":[{"name":"flip"}]}', /data\.augment/],
  ['{"novel":1}', /data\.novel is unknown/],
  ['{"window":{"length":2,"gap":1}}', /data\.window\.gap is unknown/],
  ['{"std":[0]}', /data\.std/],
  ['{"classes":[9007199254740993]}', /data\.classes/],
  ['{"categories":{"a":"b"}}', /data\.categories/],
  ["{", /JSON/],
] as const) {
  test(`the schema ${json} is declined`, () => {
    assert.throws(() => decodeSchema(json), { name: "Declined", message });
  });
}

test("empty settings and nulls are unset, and a format's other keys are passed over", () => {
  assert.deepEqual(decodeSchema(""), {});
  assert.deepEqual(decodeSchema('{"standardize":null}'), {});
  assert.deepEqual(decodeFormat('{"sheet":2,"decimal":","}'), { decimal: "," });
});

test("data is read again for another schema, but not for measured statistics", () => {
  const measured = { ...SCHEMA, standardize: true };
  assert.ok(readsAlike(measured, { ...measured, mean: [1, 2], std: [3, 4] }));
  assert.ok(!readsAlike(measured, { ...measured, missing: "drop" }));
  assert.ok(!readsAlike(SCHEMA, { ...SCHEMA, mean: [1, 2] }));
});

const REFUSED: [string, () => unknown, string, RegExp][] = [
  ["a workbook", () => new File(["PK\x03\x04"], "a.csv"), "Declined", /^a\.csv: .*workbook/],
  ["Parquet", () => new Blob(["PAR1\x15"]), "Declined", /Parquet/],
  ["gzip", () => Uint8Array.of(0x1f, 0x8b), "Declined", /gzip/],
  ["JSON", () => new File(["[]"], "a.json"), "Declined", /JSON/],
  ["paths of pictures", () => new Blob(["a,b,y\nx.png,2,0\n"]), "Declined", /column a names pictures/],
  ["a list in a cell", () => [{ a: [1], b: 2, y: 0 }], "Declined", /row 0, column a/],
  ["a huge file", () => new ArrayBuffer(MAX_BYTES + 1), "Declined", /limit of 64 MiB/],
  ["an endless line", () => new Blob([TABLE, "1".repeat(2 ** 23)]), "InputError", /line is longer than/],
  ["endless columns", () => new Blob([",".repeat(300_000)]), "InputError", /200,000 columns/],
  ["an unstated code page", () => Buffer.from(`ä${TABLE}`, "latin1"), "InputError", /state its encoding/],
  ["UTF-16 without its mark", () => Buffer.from(TABLE, "utf16le"), "InputError", /not in utf-8/],
  ["a path", () => "a.csv", "InputError", /not string/],
  ["an array without a shape", () => ({ x: new Float32Array(2), y: [0] }), "InputError", /array x must be/],
];
for (const [what, source, name, message] of REFUSED) {
  test(`${what} is refused by name`, async () => {
    await assert.rejects(readData(source() as Source, SCHEMA, SIGNATURE), { name, message });
  });
}

test("an encoding that the web lacks is declined", async () => {
  const reading = readData(new Blob([TABLE]), SCHEMA, SIGNATURE, { encoding: "cp437" });
  await assert.rejects(reading, { name: "Declined", message: /cp437/ });
});

test("the problems of all the columns are reported at once", async () => {
  const { message } = await readData(new Blob([`${TABLE}x,,2\n`]), SCHEMA, SIGNATURE).catch((error) => error);
  assert.deepEqual(message.split("\n"), [
    'the file: row 3, column a: "x" is not a number',
    "the file: row 3, column b: the cell is empty",
    'the file: row 3, column y: "2" is not a class number from 0 to 1',
  ]);
});
