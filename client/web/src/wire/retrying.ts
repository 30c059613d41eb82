/** Repeats calls through outages, and says what each refusal means. */

import { Code, ConnectError } from "@connectrpc/connect";
import { FedortError, InputError } from "../core/errors.ts";
import { bounded, now, sleep } from "../core/waiting.ts";
import { printable } from "./protocol.ts";

/** The server has moved on from what was asked about. Check in again. */
export class Outdated extends Error {}

/** The server cannot be reached. That would be the same in any run. */
export class LinkError extends FedortError {}

/** The server turns this device away, because of its settings or its key. */
export class LinkRefused extends InputError {}

const CALL_SECONDS = 60; // a transfer that takes longer goes on in a new call, from where it had got to
const TRANSIENT = [Code.Unavailable, Code.DeadlineExceeded, Code.Canceled, Code.Internal, Code.Unknown];
const SHUT_OUT = [Code.AlreadyExists, Code.FailedPrecondition, Code.Unauthenticated, Code.PermissionDenied];

/** How many seconds an outage may last, before the server's first answer and after it. */
export interface Patience {
  readonly first: number;
  readonly later: number;
}

export interface Attempts {
  /** How far the call has come. An outage counts from when this last changed. */
  readonly progress?: () => number;
  /** Called after each failure, with their number since the last progress. It may throw. */
  readonly onFailure?: (failures: number) => void;
}

export type Call<T> = (options: { signal: AbortSignal; timeoutMs: number }) => Promise<T>;

export class Retrying {
  readonly #address: string;
  readonly #patience: Patience;
  readonly #signal: AbortSignal;
  readonly #onOutage: () => void;
  #hasAnswered = false;

  constructor(address: string, patience: Patience, signal: AbortSignal, onOutage: () => void) {
    this.#address = address;
    this.#patience = patience;
    this.#signal = signal;
    this.#onOutage = onOutage;
  }

  async call<T>(call: Call<T>, { progress, onFailure }: Attempts = {}): Promise<T> {
    let [since, reached, failures] = [now(), progress?.(), 0];
    for (;;) {
      this.#signal.throwIfAborted();
      try {
        const reply = await call({ signal: this.#signal, timeoutMs: 1000 * CALL_SECONDS });
        this.#hasAnswered = true;
        return reply;
      } catch (error) {
        this.#signal.throwIfAborted();
        if (!(error instanceof ConnectError)) throw error;
        const asked = this.#pauseAskedFor(error);
        if (progress?.() !== reached) [since, reached, failures] = [now(), progress?.(), 0];
        if (asked) {
          await sleep(asked * (1 + Math.random() / 2), this.#signal);
          since = now();
        } else {
          failures++;
          onFailure?.(failures);
          await this.#backOff(failures, now() - since, error);
        }
      }
    }
  }

  async #backOff(failures: number, outage: number, last: ConnectError): Promise<void> {
    const patience = this.#hasAnswered ? this.#patience.later : this.#patience.first;
    if (outage >= patience && failures > 1) {
      // To a page, a server that does not allow its origin looks like one that is down.
      const isForeign = "location" in globalThis && new URL(this.#address).origin !== location.origin;
      const hint = isForeign && !this.#hasAnswered ? `. It must allow the origin ${location.origin}` : "";
      const cause = printable(last.rawMessage);
      throw new LinkError(
        `no answer from a server at ${this.#address} for ${patience} seconds (${cause})${hint}`,
      );
    }
    if (failures === 2) this.#onOutage();
    const pause = Math.min(0.025 * 2 ** Math.min(failures, 12), bounded(outage / 10, 1, 60));
    await sleep((pause * (1 + Math.random())) / 2, this.#signal);
  }

  /** The pause that the server asked for, if any. Throws unless the call is worth repeating. */
  #pauseAskedFor({ code, metadata, rawMessage }: ConnectError): number | undefined {
    const asked = metadata.get("retry-after-ms") ?? "";
    if (code === Code.ResourceExhausted && /^\d+$/.test(asked))
      return bounded(Number(asked) / 1000, 0.001, 3600);
    if (TRANSIENT.includes(code)) return undefined;
    if (code === Code.NotFound) throw new Outdated();
    if (code === Code.Unimplemented) throw new LinkRefused(`${this.#address} is not a fedort server`);
    const Kind = SHUT_OUT.includes(code)
      ? LinkRefused
      : code === Code.InvalidArgument
        ? InputError
        : FedortError;
    throw new Kind(`the server at ${this.#address} refused: ${printable(rawMessage)}`);
  }
}
