/** In a browser: the page's end of a device that works in a Worker. */

import { proxy, wrap } from "comlink";
import type { Hooks } from "../client/context.ts";
import type { Remote } from "../client/device.ts";
import type { Settings } from "../client/settings.ts";
import { FedortError, WorkerError } from "../core/errors.ts";
import { unlessAborted } from "../core/waiting.ts";
import type { Open } from "../worker.ts";

export function openDevice(settings: Settings, hooks: Hooks): Remote {
  const worker = settings.worker
    ? new Worker(settings.worker, { type: "module" })
    : new Worker(new URL("./worker.js", import.meta.url), { type: "module" }); // in the form that bundlers know
  const gone = new AbortController();
  worker.onerror = ({ message }) => {
    const cause =
      message || `${settings.worker ?? "worker.js"} cannot be loaded; the option worker says where it is`;
    gone.abort(new WorkerError(`the client's Worker failed: ${cause}`));
  };
  const opened = wrap<Open>(worker)(settings, proxy(hooks));
  const ask = <T>(question: (device: Remote) => Promise<T>): Promise<T> =>
    unlessAborted(opened.then(question), gone.signal);
  return {
    check: () => ask((device) => device.check()),
    run: () => ask((device) => device.run()),
    stop: () => ask((device) => device.stop()),
    predict: (query, format) => ask((device) => device.predict(query, format)),
    close: async () => {
      gone.abort(new FedortError("the Client was closed"));
      worker.terminate();
    },
  };
}
