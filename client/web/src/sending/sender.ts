/** Sends an update to the server. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import { xxhash128 } from "hash-wasm";
import type { ExchangeReply, ExchangeRequestSchema, Failure, ResultSchema } from "../gen/federation_pb.ts";
import { printable } from "../wire/protocol.ts";
import type { Packing } from "./codecs/packing.ts";
import type { Update } from "./update.ts";

/**
 * One lease's calls to the server. Each adds the caller and the lease's id, outlasts outages, and throws
 * `Outdated` once the lease is over.
 */
export interface Link {
  upload(content: Uint8Array): Promise<void>;
  /** It adds the lease's `manifestSha256` to the result. */
  report(result: Result): Promise<{ readonly refusal: string }>;
  exchange(request: Exchange): Promise<Pick<ExchangeReply, "prompt" | "refusal">>;
}

type Plain<T> = Exclude<T, { $typeName: string }>;
export type Result = Plain<MessageInitShape<typeof ResultSchema>>;
export type Exchange = Plain<MessageInitShape<typeof ExchangeRequestSchema>>;

/** The server will not count the update, and the message says why. */
export class Refused extends Error {
  override name = "Refused";
}

/** The device cannot send this update. It reports the `failure`, and stays in the run. */
export class Withheld extends Error {
  override name = "Withheld";
  readonly failure: Failure;

  constructor(failure: Failure, message: string) {
    super(message);
    this.failure = failure;
  }
}

/** Sends one lease's update, in the plain or the masked form. */
export interface Sender {
  /** Whether a second request for the same training must get the same update. */
  readonly mustRepeat: boolean;
  /** Throw Withheld if the update could not be sent. */
  check(update: Update): void;
  /** Deliver the update, or throw Refused or Withheld. */
  send(update: Update): Promise<void>;
}

/** Sends an update as it is: an upload, and then a report. */
export function plainSender(link: Link, packing: Packing): Sender {
  return {
    mustRepeat: false,
    check() {},
    send({ packed, scalars, statistics }) {
      const numbers = statistics.map((value) => {
        if (typeof value !== "number") throw new TypeError("exact sums are only ever sent masked");
        return value;
      });
      return deliver(link, packed, { vectors: packing.names, scalars, statistics: numbers });
    },
  };
}

export async function deliver(link: Link, content: Uint8Array, result: Result): Promise<void> {
  if (content.length > 0) await link.upload(content);
  const upload = { digest: await xxhash128(content), size: BigInt(content.length) };
  accepted(await link.report({ ...result, upload }));
}

/** The server's reply, unless that is a refusal. */
export function accepted<Reply extends { readonly refusal: string }>(reply: Reply): Reply {
  if (reply.refusal) throw new Refused(printable(reply.refusal));
  return reply;
}
