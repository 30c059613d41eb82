/** `Client`, the device SDK. */

import { openDevice } from "#platform";
import { Declined, FedortError, InputError, WorkerError } from "../core/errors.ts";
import type { Source, TextFormat } from "../data/index.ts";
import type { Checked, ClientOptions, Predicted } from "./api.ts";
import type { Hooks } from "./context.ts";
import type { Remote } from "./device.ts";
import { settingsOf } from "./settings.ts";

/**
 * Trains the server's model on local data. `server` is its web address, or an invitation's link.
 *
 * In a browser, all the work is done in a Worker, and only the options' functions are called on the page.
 */
export class Client {
  readonly #open: () => Remote;
  #device: Remote | undefined;
  #running: Promise<boolean> | undefined;
  #fault: InputError | undefined; // from a callback that nothing waits for

  constructor(server: string | URL, options: ClientOptions = {}) {
    const [settings, hooks] = [settingsOf(server, options), this.#hooksFor(options)];
    this.#open = () => openDevice(settings, hooks);
  }

  /** Test the data against the server's model and schema. It sends nothing of the data, but redeems an invitation. */
  check(): Promise<Checked> {
    return this.#ask((device) => device.check());
  }

  /** Take part until the run is complete (true), or until `stop` is called (false). */
  async run(): Promise<boolean> {
    if (this.#running) throw new FedortError("the Client is running already");
    this.#running = this.#ask((device) => device.run()).finally(() => {
      this.#running = undefined;
    });
    return this.#running;
  }

  /** Give up any task after the step under way, and leave. */
  async stop(): Promise<void> {
    await Promise.allSettled([this.#running, this.#device?.stop()]);
  }

  /** Predict with the newest model that has reached this device. It needs no server. */
  predict(query: Source, format: TextFormat = {}): Promise<Predicted> {
    return this.#ask((device) => device.predict(query, format));
  }

  /** Stop, and release the Worker and the loaded model. */
  async close(): Promise<void> {
    await this.stop();
    const device = this.#device;
    this.#device = undefined;
    await device?.close();
  }

  async #ask<T>(question: (device: Remote) => Promise<T>): Promise<T> {
    this.#device ??= this.#open();
    const device = this.#device;
    try {
      const answer = await question(device);
      if (this.#fault) throw this.#fault;
      return answer;
    } catch (error) {
      if (error instanceof WorkerError && device === this.#device) {
        this.#device = undefined; // so that the next call starts another
        void device.close();
      }
      const first = this.#fault ?? revived(error);
      this.#fault = undefined;
      throw first;
    }
  }

  #hooksFor({ data, approve, onModel, onProgress }: ClientOptions): Hooks {
    const fail = (error: InputError): void => {
      this.#fault ??= error;
      void this.stop();
    };
    return {
      data: () => usersCode("data", async () => (typeof data === "function" ? await data() : null) ?? null),
      approve: (job) => usersCode("approve", async () => Boolean(await approve?.(job))),
      onModel: (model) => usersCode("onModel", async () => void onModel?.(model)).catch(fail),
      onProgress: (activity) => usersCode("onProgress", async () => void onProgress?.(activity)).catch(fail),
    };
  }
}

function usersCode<T>(name: string, call: () => Promise<T>): Promise<T> {
  return call().catch((cause: unknown) => {
    throw new InputError(`the client's ${name} function failed: ${cause}`, { cause });
  });
}

/** An error with its class again, of which only the name comes through from a Worker. */
function revived(error: unknown): unknown {
  if (!(error instanceof Error) || error instanceof FedortError) return error;
  const kinds: Record<string, typeof FedortError> = {
    FedortError,
    InputError,
    Declined,
    DivergedError: InputError,
  };
  const Kind = kinds[error.name];
  return Kind ? new Kind(error.message, { cause: error }) : error;
}
