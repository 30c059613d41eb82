/** The script of Node's thread for heartbeats. */

import { parentPort } from "node:worker_threads";
import { heart } from "../wire/heart.ts";

const obey = heart((news) => parentPort?.postMessage(news));
parentPort?.on("message", obey);
parentPort?.postMessage("ready");
