/** `Client`, the device SDK. */

import type { Source, TextFormat } from "../data/index.ts";
import type { Checked, ClientOptions, Predicted } from "./api.ts";

/** Trains the server's model on local data. `server` is its web address, or an invitation's link. */
export declare class Client {
  constructor(server: string | URL, options?: ClientOptions);
  /** Test the data against the server's model and schema. It sends nothing of the data, but redeems an invitation. */
  check(): Promise<Checked>;
  /** Take part until the run is complete (true), or until `stop` is called (false). */
  run(): Promise<boolean>;
  /** Give up any task after the step under way, and leave. */
  stop(): Promise<void>;
  /** Predict with the newest model that has reached this device. It needs no server. */
  predict(query: Source, format?: TextFormat): Promise<Predicted>;
  /** Stop, and release the Worker. */
  close(): Promise<void>;
}
