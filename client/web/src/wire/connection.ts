/** The device's connection, which retries calls and resumes transfers through outages. */

import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { type Client, createClient } from "@connectrpc/connect";
import { bytesToHex, randomBytes } from "@noble/hashes/utils.js";
import { FedortError } from "../core/errors.ts";
import * as pb from "../gen/federation_pb.ts";
import type { Beat, News } from "./heart.ts";
import { CHUNK_BYTES, MAX_OPEN_RUNS, SMALLEST_CHUNK_BYTES, TASK_FORMAT, VERSION } from "./protocol.ts";
import { type Call, Outdated, type Retrying } from "./retrying.ts";
import { type Route, transportFor } from "./transport.ts";

export type CheckInRequest = Partial<Omit<pb.CheckInRequest, "$typeName">>;
export type Digest = (content: Uint8Array) => Promise<string>;
export type OnBytes = (done: number, total: number) => void;

const DOWNLOAD_TRIES = 3;
const BRIEFLY = { timeoutMs: 1000 };

/** One instance's calls to the server, with a method for each RPC. */
export class Connection {
  readonly #route: Route;
  readonly #retrying: Retrying;
  readonly #service: Client<typeof pb.Federation>;
  #caller: pb.Caller;
  #chunkBytes = CHUNK_BYTES;
  #end: pb.End | undefined; // if a heartbeat has told of it

  constructor(route: Route, clientId: string, retrying: Retrying) {
    this.#route = route;
    this.#retrying = retrying;
    this.#service = createClient(pb.Federation, transportFor(route));
    const instance = bytesToHex(randomBytes(16));
    this.#caller = create(pb.CallerSchema, {
      protocolVersion: VERSION,
      taskFormat: TASK_FORMAT,
      clientId,
      instance,
    });
  }

  get address(): string {
    return this.#route.address;
  }

  get id(): string {
    return this.#caller.clientId;
  }

  get instance(): string {
    return this.#caller.instance;
  }

  describe(openRuns: readonly string[] = []): Promise<pb.Description> {
    this.#end = undefined;
    const caller = { ...this.#caller, openRuns: openRuns.slice(-MAX_OPEN_RUNS) };
    return this.#call((options) => this.#service.describe(caller, options));
  }

  /** Name this run in the calls from now on, with any reason for staying out of it. */
  speakOf(runId: string, abstention: pb.Abstention = pb.Abstention.NONE): void {
    this.#caller = { ...this.#caller, runId, abstention };
  }

  /** Tell the server at once what `speakOf` has set, if it is there. */
  async announce(): Promise<void> {
    await Promise.allSettled([this.#service.describe(this.#caller, BRIEFLY)]);
  }

  async checkIn(request: CheckInRequest): Promise<pb.CheckInReply> {
    try {
      return await this.#call((options) =>
        this.#service.checkIn({ ...request, caller: this.#caller }, options),
      );
    } catch (error) {
      if (!(error instanceof Outdated && this.#end)) throw error;
      return create(pb.CheckInReplySchema, { answer: { case: "end", value: this.#end } });
    }
  }

  /** The blob's content, once it matches its digest. The caller has checked its size. */
  async download(blob: pb.Blob, digestOf: Digest, onBytes: OnBytes): Promise<Uint8Array<ArrayBuffer>> {
    const content = new Uint8Array(Number(blob.size));
    for (let tries = 0; tries < DOWNLOAD_TRIES; tries++) {
      let done = 0;
      const fetchRest: Call<void> = async (options) => {
        const place = { digest: blob.digest, offset: BigInt(done), chunkBytes: this.#chunkBytes };
        for await (const { data } of this.#service.download({ caller: this.#caller, ...place }, options)) {
          if (done + data.length > content.length) {
            throw new FedortError(`the server at ${this.address} sent more than it announced`);
          }
          content.set(data, done);
          done += data.length;
          onBytes(done, content.length);
        }
      };
      await this.#transfer(fetchRest, () => done);
      if (done === content.length && (await digestOf(content)) === blob.digest) return content;
    }
    throw new FedortError(`a download from ${this.address} does not match its digest`);
  }

  /** Upload an update, resuming from whatever the server has after an interruption. */
  async upload(leaseId: string, content: Uint8Array, onBytes: OnBytes): Promise<void> {
    let [received, isCertain] = [0, true];
    const sendRest: Call<void> = async (options) => {
      const send = async (offset: number, data: Uint8Array): Promise<number> => {
        const chunk = { caller: this.#caller, leaseId, offset: BigInt(offset), data };
        return Number((await this.#service.uploadOne(chunk, options)).received);
      };
      if (!isCertain) [received, isCertain] = [await send(0, new Uint8Array(0)), true];
      while (received < content.length) {
        const chunk = content.subarray(received, received + this.#chunkBytes);
        await send(received, chunk);
        received += chunk.length;
        onBytes(received, content.length);
      }
    };
    // A call that was only rate-limited stored nothing, and asking would use up the next permitted call.
    const doubt = (): void => {
      isCertain = false;
    };
    await this.#transfer(sendRest, () => received, doubt);
  }

  report(request: MessageInitShape<typeof pb.ReportRequestSchema>): Promise<pb.ReportReply> {
    const whole = { ...create(pb.ReportRequestSchema, request), caller: this.#caller };
    return this.#call((options) => this.#service.report(whole, options));
  }

  exchange(request: MessageInitShape<typeof pb.ExchangeRequestSchema>): Promise<pb.ExchangeReply> {
    const whole = { ...create(pb.ExchangeRequestSchema, request), caller: this.#caller };
    return this.#call((options) => this.#service.exchange(whole, options));
  }

  /** What the heartbeats' thread needs to keep a lease alive. */
  beatFor(lease: pb.Lease, version: number, leaves: boolean): Beat {
    const [route, caller, seconds] = [this.#route, this.#caller, lease.heartbeatSeconds];
    return { route, caller, lease: lease.id, weightsRound: BigInt(version), seconds, leaves };
  }

  /** Remember an end that a heartbeat tells of, since the server may be gone by the next call. */
  hear({ reply }: News): void {
    this.#end = reply.end ?? this.#end;
  }

  async leave(): Promise<void> {
    await Promise.allSettled([this.#service.leave(this.#caller, BRIEFLY)]);
  }

  #call<T>(call: Call<T>): Promise<T> {
    return this.#retrying.call(call, { onFailure: () => this.#giveUpIfOver() });
  }

  async #transfer(call: Call<void>, progress: () => number, onBreak?: () => void): Promise<void> {
    let isUnbroken = true;
    const onFailure = (failures: number): void => {
      this.#giveUpIfOver();
      onBreak?.();
      isUnbroken = false;
      // The link may not last for one whole chunk.
      if (failures > 1) this.#chunkBytes = Math.max(SMALLEST_CHUNK_BYTES, this.#chunkBytes / 4);
    };
    await this.#retrying.call(call, { progress, onFailure });
    if (isUnbroken) this.#chunkBytes = Math.min(CHUNK_BYTES, 2 * this.#chunkBytes);
  }

  #giveUpIfOver(): void {
    if (this.#end) throw new Outdated();
  }
}
