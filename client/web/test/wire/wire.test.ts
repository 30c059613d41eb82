import assert from "node:assert/strict";
import { test } from "node:test";
import { addressOf, invitationIn } from "../../src/wire/address.ts";
import { decodeJob } from "../../src/wire/job.ts";
import { checkId, printable } from "../../src/wire/protocol.ts";

test("a link gives the address behind a proxy, and the invitation, which no error shows", () => {
  const link = "https://example.org/study/index.html?from=mail#invitation=a-b_c.d";
  assert.deepEqual([addressOf(link), invitationIn(link)], ["https://example.org/study", "a-b_c.d"]);
  assert.throws(
    () => addressOf("localhost:8080/#invitation=secret"),
    /https:\/\/.*unlike "localhost:8080\/"$/,
  );
});

test("a server's words cannot move a terminal's cursor, and an id is printable", () => {
  assert.equal(printable("é b\x1b[2J\n\u202e😀"), "é b [2J  😀");
  assert.equal(checkId("St. Mary's 東"), "St. Mary's 東");
  for (const id of ["", "a\nb", "x".repeat(129)]) assert.throws(() => checkId(id), /1 to 128 printable/);
});

test("a job may have keys that are unknown, but no value that cannot be read", () => {
  assert.equal(decodeJob('{"rounds": 3, "later": 1}').rounds, 3);
  assert.throws(() => decodeJob('{"epsilon": "none"}'), /a job that this fedort cannot read/);
});
