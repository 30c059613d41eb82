import assert from "node:assert/strict";
import { test } from "node:test";
import { bytesToHex, hexToBytes } from "@noble/hashes/utils.js";
import { Failure, Phase } from "../../src/gen/federation_pb.ts";
import { fillWithMask, KeyPair } from "../../src/sending/secure-aggregation/ciphers.ts";
import { type Items, Masker, type Prompt } from "../../src/sending/secure-aggregation/masker.ts";
import { split } from "../../src/sending/secure-aggregation/shamir.ts";
import { Words } from "../../src/sending/secure-aggregation/words.ts";
import { MASKING } from "./examples.ts";

const NONE = new Uint8Array(0);

/** The device at seat 0 of five, of which three must stay, and the prompts of an honest server. */
function attempt(least = 2) {
  const maskers = Array.from({ length: 5 }, () => new Masker(MASKING, least));
  const keysFor = (seat: number): Prompt => {
    const others = [...maskers.entries()].filter(([other]) => other !== seat);
    const items = Object.fromEntries(others.map(([other, { keys }]) => [other, keys.slice(0, 64)]));
    return { phase: Phase.SHARES, seat, clients: 5, items };
  };
  const from = (phase: Phase, seats: number[], item: (seat: number) => Uint8Array | undefined): Prompt => {
    const items: Items = Object.fromEntries(seats.map((seat) => [seat, item(seat) ?? NONE]));
    return { phase, seat: 0, clients: seats.length + 1, items };
  };
  const own = maskers[0] as Masker;
  return {
    own,
    keys: keysFor(0),
    mail: (...seats: number[]) => from(Phase.VECTOR, seats, (seat) => maskers[seat]?.share(keysFor(seat))[0]),
    survivors: (...seats: number[]) => from(Phase.UNMASKING, seats, () => NONE),
    mask: (prompt: Prompt) => own.mask(prompt, new Words(new Int32Array(1), new BigInt64Array(1))),
  };
}

const declined = (message: RegExp) => ({ name: "Withheld", failure: Failure.DECLINED, message });

test("keys and masks are those of RFC 7748 and RFC 8439", () => {
  const pair = new KeyPair(hexToBytes("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"));
  assert.equal(bytesToHex(pair.public), "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a");
  const mask = fillWithMask(new Uint8Array(32), new Uint8Array(16).fill(7));
  assert.equal(bytesToHex(mask), "76b8e0ada0f13d90405d6ae55386bd28");
});

test("shares lie on a random polynomial of the full degree", () => {
  const prime = 2n ** 256n + 297n;
  const [a = 0n, b = 0n, c = 0n] = [0, 1, 2]
    .map(split(Uint8Array.of(9), 3))
    .map((x) => BigInt(`0x${bytesToHex(x)}`));
  assert.equal((3n * a - 3n * b + c - 9n) % prime, 0n);
  assert.notEqual((2n * a - b - 9n) % prime, 0n);
  assert.notDeepEqual(split(Uint8Array.of(9), 3)(0), split(Uint8Array.of(9), 3)(0));
});

test("a first prompt is declined unless it has the graph's neighbours, with usable keys", () => {
  const faults: [RegExp, (keys: Prompt, some: Uint8Array) => Partial<Prompt>][] = [
    [/other neighbours/, ({ items: { 4: _, ...items } }) => ({ items })],
    [/other neighbours/, ({ items: { 4: _, ...items } }, some) => ({ items: { ...items, 0: some } })],
    [/other neighbours/, ({ items: { 4: _, ...items } }, some) => ({ items: { ...items, 5: some } })],
    [/other neighbours/, () => ({ seat: 5 })],
    [/other neighbours/, () => ({ clients: 6 })],
    [/unusable/, ({ items }) => ({ items: { ...items, 1: new Uint8Array(64) } })],
    [/unusable/, ({ items }, some) => ({ items: { ...items, 1: some.slice(0, 63) } })],
    [/out of turn/, () => ({ phase: Phase.VECTOR })],
    [/would be of 1 clients/, () => ({ clients: 1, items: {} })],
  ];
  for (const [message, fault] of faults) {
    const { own, keys } = attempt();
    assert.throws(() => own.share({ ...keys, ...fault(keys, keys.items[1] ?? NONE) }), declined(message));
  }
});

test("a claimed cohort costs a device no more than the keys that came", () => {
  const own = new Masker({ range: 16, max_dropout: 0.5, max_colluding: 0.499 }, 2);
  assert.throws(() => own.share({ ...attempt().keys, clients: 2 ** 32 - 1 }), declined(/other neighbours/));
});

test("a vector is masked only against enough neighbours, whose shares are whole", async () => {
  const faults: [RegExp, number, (mail: (...seats: number[]) => Prompt) => Prompt][] = [
    [/too many devices/, 2, (mail) => ({ ...mail(1), clients: 3 })],
    [/too many devices/, 2, (mail) => ({ ...mail(1, 2), clients: 2 })],
    [/counts devices that have dropped out/, 2, (mail) => ({ ...mail(1, 2), clients: 4 })],
    [/no neighbour/, 2, (mail) => mail(1, 2, 7)],
    [/joins none below 4/, 4, (mail) => mail(1, 2)],
    [/altered/, 2, (mail) => ({ ...mail(1, 2), items: { ...mail(3).items, 4: new Uint8Array(82) } })],
  ];
  for (const [message, least, fault] of faults) {
    const { own, keys, mail, mask } = attempt(least);
    own.share(keys);
    await assert.rejects(mask(fault(mail)), declined(message));
  }
});

test("no share is revealed for too few survivors, or for a device that sent none", async () => {
  const faults: [RegExp, number, number[]][] = [
    [/too many devices/, 2, [1]],
    [/no neighbour/, 2, [1, 2, 4]],
    [/no neighbour/, 2, [0, 1]],
    [/joins none below 4/, 4, [1, 2]],
  ];
  for (const [message, least, seats] of faults) {
    const { own, keys, mail, mask, survivors } = attempt(least);
    own.share(keys);
    await mask(mail(1, 2, 3));
    assert.throws(() => own.reveal(survivors(...seats)), declined(message));
  }
});

test("each phase is answered once and in order, so no seat's two shares are both revealed", async () => {
  const { own, keys, mail, mask, survivors } = attempt();
  const [sharers, outOfTurn] = [mail(1, 2, 3), declined(/out of turn/)];
  await assert.rejects(mask(sharers), outOfTurn);
  own.share(keys);
  assert.throws(() => own.share(keys), outOfTurn);
  assert.throws(() => own.reveal(survivors(1, 2)), outOfTurn);
  await mask(sharers);
  await assert.rejects(mask(sharers), outOfTurn);
  const lengths = Object.values(own.reveal(survivors(1, 2))).map(({ length }) => length);
  assert.deepEqual(lengths, [33, 33, 33, 33]);
  assert.throws(() => own.reveal(survivors(1, 3)), outOfTurn);
});
