/** The Worker's script. A device runs in one copy of it, and starts a second for its heartbeats. */

import { expose, proxy } from "comlink";
import type { Hooks } from "./client/context.ts";
import { Device } from "./client/device.ts";
import type { Settings } from "./client/settings.ts";
import { FedortError } from "./core/errors.ts";
import { locateWasm } from "./engine/wasm.ts";
import { Database } from "./store/database.ts";
import { heart, type News, type Order, type StartHeart } from "./wire/heart.ts";

const HEART = "fedort-heartbeats";

const startHeart: StartHeart = (onNews) =>
  new Promise((resolve, reject) => {
    const thread = new Worker(location.href, { type: "module", name: HEART });
    thread.onerror = () => reject(new FedortError("the Worker for the heartbeats cannot be started"));
    thread.onmessage = ({ data }: MessageEvent<News | "ready">) => {
      if (data !== "ready") onNews(data);
      else resolve({ post: (order) => thread.postMessage(order), close: () => thread.terminate() });
    };
  });

function open(settings: Settings, hooks: Hooks) {
  locateWasm(settings.wasm ?? new URL("ort-wasm-simd-threaded.wasm", location.href).href);
  return proxy(new Device(settings, hooks, new Database(settings.state ?? "fedort"), startHeart));
}

export type Open = typeof open;

if (self.name === HEART) {
  const obey = heart((news) => postMessage(news));
  self.onmessage = ({ data }: MessageEvent<Order>) => obey(data);
  postMessage("ready");
} else expose(open);
