/**
 * What a device keeps between rounds: personal parameters, an algorithm's variables and residuals.
 *
 * A new state is written beside the last few that counted, since whether it counts too is known only once its
 * round is committed. The older ones let a run go back.
 */

import { FedortError } from "../core/errors.ts";
import { prune, type Store } from "./store.ts";

export type State = Record<string, Float32Array>;

const MOST_STATES = 1000;

/** One client's states in one run. `counted` is the round in which the server last counted its update. */
export class KeptStates {
  readonly #store: Store;
  readonly #prefix: string;
  readonly #warn: (message: string) => void;

  constructor(store: Store, home: string, warn: (message: string) => void) {
    this.#store = store;
    this.#prefix = `${home}kept/`;
    this.#warn = warn;
  }

  /** The state that the server last counted. If that is too old to be kept, the newest is used. */
  async read(counted: number, nextRound: number): Promise<State> {
    const rounds = await this.#rounds();
    const [newest, previous = 0] = rounds.toReversed();
    if (newest === undefined) {
      if (counted) {
        await this.#store.set(this.#key(counted), {});
        this.#warn(`this device's state of round ${counted} is gone, so it starts afresh`);
      }
      return {};
    }
    // A state that another was built on had counted, so a server that does not know of it has gone back.
    if (previous > counted || newest > nextRound) {
      const isKept = rounds.includes(counted);
      if (!isKept) await this.#store.set(this.#key(counted), await this.#store.get(this.#key(newest)));
      const what = isKept ? "goes back with it" : `keeps what it had learned by round ${newest}`;
      this.#warn(`the server has gone back to an earlier round, and this device ${what}`);
    }
    const state = await this.#store.get<State>(this.#key(counted));
    if (state || !counted) return state ?? {};
    throw new FedortError(
      `this device's state of round ${counted} is missing, so another device may have used its id. ` +
        "Restore its storage, or clear it to start afresh",
    );
  }

  /** Write a round's state, and delete all others but the last `keep` that counted, or at least two. */
  async write(round: number, state: State, counted: number, keep: number): Promise<void> {
    const rounds = await this.#rounds();
    if (!counted && rounds.length === 0) {
      await this.#store.set(this.#key(0), {}); // so that a run can go back to its start
      rounds.push(0);
    }
    const spared = rounds
      .filter((other) => other <= counted)
      .slice(-Math.max(2, Math.min(keep, MOST_STATES)));
    await prune(
      this.#store,
      this.#prefix,
      spared.map((other) => this.#key(other)),
    );
    await this.#store.set(this.#key(round), state);
  }

  #key(round: number): string {
    return this.#prefix + round;
  }

  async #rounds(): Promise<number[]> {
    const keys = await this.#store.keys(this.#prefix);
    return keys.map((key) => Number(key.slice(this.#prefix.length))).sort((a, b) => a - b);
  }
}
