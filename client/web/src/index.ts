/** A fedort device for browsers and Node. */

export type { Activity, Checked, ClientOptions, DataFunction, Model, Predicted } from "./client/api.ts";
export { Client } from "./client/client.ts";
export { Declined, FedortError, InputError } from "./core/errors.ts";
export type { Tensor } from "./core/tensors.ts";
export type { Answer, Arrays, Row, Source, Summary, TextFormat } from "./data/index.ts";
export type { Job } from "./wire/job.ts";
