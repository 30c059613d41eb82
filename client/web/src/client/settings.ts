/** A client's options, checked, and in a form that can be sent to a Worker. */

import * as v from "valibot";
import { InputError } from "../core/errors.ts";
import type { Source, TextFormat } from "../data/index.ts";
import { decodeFormat } from "../data/settings/format.ts"; // the readers stay out of the page
import { type DemandOptions, Demands } from "../sending/demands.ts";
import { addressOf, invitationIn } from "../wire/address.ts";
import { checkId } from "../wire/protocol.ts";
import type { ClientOptions } from "./api.ts";

export interface Settings {
  readonly address: string;
  readonly invitation?: string;
  readonly id?: string;
  /** The id that the data's file suggests. */
  readonly fileId?: string;
  readonly data?: Source | "function";
  readonly test?: Source;
  readonly format: TextFormat;
  readonly demands: DemandOptions;
  readonly asksApproval: boolean;
  readonly keepsModel: boolean;
  readonly stay: boolean;
  readonly wait?: number;
  readonly maxBytes: number;
  readonly state?: string;
  readonly worker?: string;
  readonly wasm?: string;
}

const Address = v.union([v.string(), v.instance(URL)]);
const Data = v.custom(
  (value) => Object(value) === value,
  "it must be a file, a list of rows or arrays by name",
);
// An unknown option is refused, since a misspelt demand would otherwise leave the site unprotected.
const Options = v.partial(
  v.strictObject(
    {
      data: Data,
      test: Data,
      format: v.looseObject({}),
      id: v.string(),
      invitation: v.string(),
      secureOnly: v.boolean(),
      minCohort: v.number(),
      maxEpsilon: v.number(),
      maxDelta: v.number(),
      localNoise: v.boolean(),
      approve: v.function(),
      stay: v.boolean(),
      wait: v.pipe(v.number(), v.minValue(0)),
      maxBytes: v.pipe(v.number(), v.minValue(1)),
      keepModel: v.boolean(),
      onModel: v.function(),
      onProgress: v.function(),
      state: v.pipe(v.string(), v.nonEmpty()),
      worker: Address,
      wasm: Address,
    } satisfies Record<keyof ClientOptions, unknown>,
    "there is no such option",
  ),
);

export function settingsOf(server: string | URL, options: ClientOptions): Settings {
  const [issue] = v.safeParse(Options, options).issues ?? [];
  if (issue) throw new InputError(`the client's option ${v.getDotPath(issue)}: ${issue.message}`);
  const { data, invitation, id, secureOnly, minCohort, maxEpsilon, maxDelta, localNoise } = options;
  const demands = { secureOnly, minCohort, maxEpsilon, maxDelta, localNoise };
  new Demands(demands); // which refuses bad ones
  return {
    address: addressOf(server),
    invitation: invitation ? (invitationIn(invitation) ?? invitation) : invitationIn(server),
    id: id === undefined ? id : checkId(id),
    fileId: data instanceof File ? data.name.replace(/\.gz$/i, "").replace(/(?<=.)\.[^.]+$/, "") : undefined,
    data: typeof data === "function" ? "function" : data,
    test: options.test,
    format: decodeFormat(JSON.stringify(options.format ?? {})),
    demands,
    asksApproval: Boolean(options.approve),
    keepsModel: options.keepModel ?? Boolean(options.onModel),
    stay: options.stay ?? false,
    wait: options.wait,
    maxBytes: options.maxBytes ?? 2 ** 28,
    state: options.state,
    worker: absolute(options.worker),
    wasm: absolute(options.wasm),
  };
}

/** An address as the page means it, which a Worker would read as relative to its own script. */
function absolute(address: string | URL | undefined): string | undefined {
  return address && new URL(address, globalThis.document?.baseURI ?? import.meta.url).href;
}
