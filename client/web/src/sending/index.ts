/**
 * All that lies between a finished piece of work and the wire. For each lease:
 *
 * 1. `Demands.checkTask` declines a task that goes beyond the site's terms. Store what it returns.
 * 2. `Stages.outgoing`, `evaluationUpdate` or `measurementUpdate` makes the `Update`.
 * 3. `Demands.sender` gives the plain or the secure `Sender`, which checks the update and sends it.
 *
 * If the task `drawsNoise`, store the update first and check it afterwards, or a refusal would tell of a draw that
 * is redone. Otherwise check it first, before any state is stored.
 */

export { decodeVector, encodedSize } from "./codecs/packing.ts";
export { type DemandOptions, Demands, NOTHING_SPENT, type Spent } from "./demands.ts";
export { type Link, Refused, type Sender, Withheld } from "./sender.ts";
export { Stages, type Trained } from "./stages.ts";
export { evaluationUpdate, measurementUpdate, type Update } from "./update.ts";
