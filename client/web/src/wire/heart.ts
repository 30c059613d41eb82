/**
 * Heartbeats, from a thread of their own.
 *
 * A step blocks the device's thread for as long as it takes, and a hidden page's timers fire once a minute.
 */

import { createClient } from "@connectrpc/connect";
import { bounded, now, sleep } from "../core/waiting.ts";
import { type Caller, Federation, type HeartbeatReply, Stage } from "../gen/federation_pb.ts";
import { type Route, transportFor } from "./transport.ts";

/** What to say for one lease. */
export interface Beat {
  readonly route: Route;
  readonly caller: Caller;
  readonly lease: string;
  readonly weightsRound: bigint;
  readonly seconds: number;
  /** Whether to leave as soon as the run ends, so that the server need not wait for a long step. */
  readonly leaves: boolean;
}

/** To begin beating, to note progress in a stage, or to stop. */
export type Order = { readonly beat: Beat } | { readonly stage: Stage } | "rest";

/** A reply that says to abandon the work, or that the run is over. */
export interface News {
  readonly lease: string;
  readonly reply: HeartbeatReply;
}

/** The device's end of the thread. */
export interface Heart {
  post(order: Order): void;
  close(): void;
}

/** Starts the thread, and resolves once it is listening. */
export type StartHeart = (onNews: (news: News) => void) => Promise<Heart>;

const CALL_MS = 15_000;

/** The thread's end: returns the handler of its orders. */
export function heart(tell: (news: News) => void): (order: Order) => void {
  let [stage, progressed]: [Stage, number] = [Stage.UNSPECIFIED, now()];
  let beating = new AbortController();

  async function beat({ route, caller, lease, weightsRound, seconds, leaves }: Beat, signal: AbortSignal) {
    const service = createClient(Federation, transportFor(route));
    const options = { signal, timeoutMs: CALL_MS };
    for (let pause = seconds; !signal.aborted; ) {
      try {
        await sleep(bounded(pause, 0.05, 600), signal);
        const stalledSeconds = now() - progressed;
        const reply = await service.heartbeat({ caller, weightsRound, stage, stalledSeconds }, options);
        pause = reply.nextSeconds;
        if (reply.abandon || reply.end) tell({ lease, reply });
        if (reply.end && leaves) await service.leave(caller, options);
      } catch {
        // The next beat may get through, and the device's own calls report whatever lasts.
      }
    }
  }

  return (order) => {
    progressed = now();
    if (order !== "rest" && "stage" in order) {
      stage = order.stage;
      return;
    }
    beating.abort();
    [stage, beating] = [Stage.UNSPECIFIED, new AbortController()];
    if (order !== "rest") void beat(order.beat, beating.signal);
  };
}
