/** In Node: the device works in the caller's thread, and its heartbeats in another. */

import { once } from "node:events";
import { extname } from "node:path";
import { Worker } from "node:worker_threads";
import type { Hooks } from "../client/context.ts";
import { Device, type Remote } from "../client/device.ts";
import type { Settings } from "../client/settings.ts";
import { Folder } from "../store/folder.ts";
import type { StartHeart } from "../wire/heart.ts";

const startHeart: StartHeart = async (onNews) => {
  const script = new URL(`node-heart${extname(import.meta.url)}`, import.meta.url); // as a source, or built
  const thread = new Worker(script, { execArgv: [] });
  await once(thread, "message");
  thread.on("message", onNews);
  return { post: (order) => thread.postMessage(order), close: () => void thread.terminate() };
};

export function openDevice(settings: Settings, hooks: Hooks): Remote {
  return new Device(settings, hooks, new Folder(settings.state ?? ".fedort"), startHeart);
}
