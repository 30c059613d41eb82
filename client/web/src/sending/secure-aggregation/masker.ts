/** A device's side of one attempt. Its secrets are made for that attempt, and never leave memory. */

import { concatBytes, randomBytes } from "@noble/hashes/utils.js";
import type { Masking } from "../../core/task.ts";
import { Failure, type Prompt as Message, Phase } from "../../gen/federation_pb.ts";
import { Withheld } from "../sender.ts";
import { commitment, fillWithMask, KEY_BYTES, KeyPair, seal, unseal } from "./ciphers.ts";
import { areNeighbours, design, type NeighbourGraph } from "./graph.ts";
import { SHARE_BYTES, split } from "./shamir.ts";
import type { Words } from "./words.ts";

/** By the seat that each is from, for or about. */
export type Items = Record<number, Uint8Array>;

/** The server's message that opens a phase: a device's neighbours' keys, shares, or survival. */
export type Prompt = Pick<Message, "phase" | "seat" | "clients" | "items">;

/** The keys that a device has in common with one neighbour. */
interface Peer {
  readonly sealing: (purpose: string) => Uint8Array;
  readonly mask: Uint8Array;
}

/** Leave the attempt, for this reason. */
export function abort(reason: string): never {
  throw new Withheld(Failure.DECLINED, reason);
}

/**
 * Masks one device's update. Call `share`, `mask` and `reveal` once each, in that order.
 *
 * Each throws Withheld if the server misbehaves, or if the sum would be of fewer than `least` clients.
 */
export class Masker {
  readonly #seed = randomBytes(KEY_BYTES);
  readonly #sealing = new KeyPair();
  readonly #pairing = new KeyPair();
  readonly keys = concatBytes(this.#sealing.public, this.#pairing.public, commitment(this.#seed));
  readonly #masking: Masking;
  readonly #least: number;
  readonly #peers = new Map<number, Peer>();
  /** For each seat, this device's share of its seed and then of its key for masks. */
  readonly #held = new Map<number, Uint8Array>();
  #phase: Phase = Phase.KEYS;
  #seat = 0;
  #graph?: NeighbourGraph;

  constructor(masking: Masking, least: number) {
    this.#masking = masking;
    this.#least = least;
  }

  /** Split both secrets, and return each neighbour's shares, encrypted for it alone. */
  share(prompt: Prompt): Items {
    const [keys, { seat }] = [this.#enter(Phase.SHARES, prompt), prompt];
    // The keys bound the work, since the server could claim a cohort of any size.
    const graph = design(prompt.clients, this.#masking.max_dropout, this.#masking.max_colluding, keys.length);
    if (keys.length !== graph.degree || !keys.every(([other]) => areNeighbours(graph, seat, other))) {
      abort("the server named other neighbours than the graph has");
    }
    [this.#graph, this.#seat] = [graph, seat];
    const secrets = [this.#seed, this.#pairing.secret].map((secret) => split(secret, graph.threshold));
    const sharesOf = (holder: number): Uint8Array =>
      concatBytes(...secrets.map((shareOf) => shareOf(holder)));
    this.#held.set(seat, sharesOf(seat));
    const sealed: Items = {};
    for (const [other, publicKeys] of keys) {
      const peer = orAbort(() => this.#agree(publicKeys), "a neighbour's key is unusable");
      this.#peers.set(other, peer);
      sealed[other] = seal(peer.sealing(`shares ${seat} ${other}`), sharesOf(other));
    }
    return sealed;
  }

  /** Mask the words in place, against the neighbours whose shares came. */
  async mask(prompt: Prompt, words: Words): Promise<void> {
    const mail = this.#enter(Phase.VECTOR, prompt);
    this.#checkEnough(prompt, mail, this.#peers);
    const masks: [Uint8Array, 1 | -1][] = [[this.#seed, 1]];
    for (const [other, sealed] of mail) {
      const peer = this.#peers.get(other) as Peer;
      const opened = () => unseal(peer.sealing(`shares ${other} ${this.#seat}`), sealed);
      this.#held.set(other, orAbort(opened, "a neighbour's shares were altered on the way"));
      masks.push([peer.mask, this.#seat < other ? 1 : -1]);
    }
    const buffer = new Uint8Array(words.byteLength);
    for (const [key, sign] of masks) {
      words.add(fillWithMask(key, buffer), sign);
      // A large model's masks take seconds, in which heartbeats must go on.
      if (buffer.length > 2 ** 20) await new Promise((resolve) => setTimeout(resolve));
    }
  }

  /** Return a share of each survivor's seed, and of each drop-out's key. Forget the others. */
  reveal(prompt: Prompt): Items {
    const arrived = this.#enter(Phase.UNMASKING, prompt);
    this.#checkEnough(prompt, arrived, this.#held);
    const survivors = new Set([this.#seat, ...arrived.map(([seat]) => seat)]);
    const revealed: Items = {};
    for (const [seat, shares] of this.#held) {
      revealed[seat] = survivors.has(seat) ? shares.slice(0, SHARE_BYTES) : shares.slice(SHARE_BYTES);
    }
    this.#held.clear();
    return revealed;
  }

  /** Move on to a phase, and return its prompt's items. */
  #enter(phase: Phase, prompt: Prompt): [seat: number, item: Uint8Array][] {
    if (prompt.phase !== phase || phase !== this.#phase + 1) abort("the server asked for a step out of turn");
    this.#phase = phase;
    if (prompt.clients < this.#least) {
      abort(`the sum would be of ${prompt.clients} clients, and this one joins none below ${this.#least}`);
    }
    return Object.entries(prompt.items).map(([seat, item]) => [Number(seat), item]);
  }

  #checkEnough(
    { clients }: Prompt,
    present: [number, Uint8Array][],
    known: ReadonlyMap<number, unknown>,
  ): void {
    const graph = this.#graph ?? abort("the server asked for a step out of turn");
    if (present.some(([seat]) => seat === this.#seat || !known.has(seat))) {
      abort("the server named a device that is no neighbour");
    }
    if (present.length + 1 < graph.threshold || clients < graph.least)
      abort("too many devices have dropped out");
    if (clients > graph.size - (graph.degree - present.length)) {
      abort("the server counts devices that have dropped out");
    }
  }

  #agree(publicKeys: Uint8Array): Peer {
    return {
      sealing: this.#sealing.agree(publicKeys.subarray(0, KEY_BYTES)),
      mask: this.#pairing.agree(publicKeys.subarray(KEY_BYTES))("mask"),
    };
  }
}

function orAbort<T>(attempt: () => T, reason: string): T {
  try {
    return attempt();
  } catch {
    return abort(reason);
  }
}
