/** The device behind a `Client`. In a browser it lives in the Worker. */

import { InputError } from "../core/errors.ts";
import type { Source, TextFormat } from "../data/index.ts";
import { nameFor, type Store } from "../store/store.ts";
import { Connection } from "../wire/connection.ts";
import type { StartHeart } from "../wire/heart.ts";
import { Identities } from "../wire/identity.ts";
import { checkId } from "../wire/protocol.ts";
import { type Patience, Retrying } from "../wire/retrying.ts";
import type { Checked, Predicted } from "./api.ts";
import { Attendance } from "./attendance.ts";
import { check } from "./check.ts";
import type { Context, Hooks } from "./context.ts";
import { Control } from "./control.ts";
import { Membership } from "./membership.ts";
import { Models } from "./models.ts";
import type { Settings } from "./settings.ts";

/** A device as its Client sees it, perhaps from another thread. */
export type Remote = Pick<Device, keyof Device>;

const CHECK_SECONDS = 30; // for which an outage may last, unless the program says otherwise
const FIRST_SECONDS = 300;
const REMEMBERED_INSTANCES = 8;
const UNNAMED = "unnamed"; // the id under which a client that has none yet checks

export class Device {
  readonly #settings: Settings;
  readonly #hooks: Hooks;
  readonly #store: Store;
  readonly #startHeart: StartHeart;
  readonly #identities: Identities;
  readonly #models: Models;
  #stopping = new AbortController();

  constructor(settings: Settings, hooks: Hooks, store: Store, startHeart: StartHeart) {
    this.#settings = settings;
    this.#hooks = hooks;
    this.#store = store;
    this.#startHeart = startHeart;
    this.#identities = new Identities(store, settings.address);
    this.#models = new Models(store, settings.address);
  }

  check(): Promise<Checked> {
    const seconds = this.#settings.wait ?? CHECK_SECONDS;
    return this.#connected({ first: seconds, later: seconds }, check, UNNAMED);
  }

  async run(): Promise<boolean> {
    const [{ data, wait, stay }, { signal }] = [this.#settings, this.#stopping];
    if (data === undefined) throw new InputError("a client needs the option data to take part in a run");
    const patience = { first: wait ?? (stay ? Infinity : FIRST_SECONDS), later: wait ?? Infinity };
    try {
      await this.#connected(patience, (context) => this.#takePart(context));
      return true;
    } catch (error) {
      if (signal.aborted) return false;
      throw error;
    }
  }

  async stop(): Promise<void> {
    this.#stopping.abort(new DOMException("the client was stopped", "AbortError"));
    this.#stopping = new AbortController();
  }

  async predict(query: Source, format: TextFormat): Promise<Predicted> {
    const { invitation, id, fileId, format: own } = this.#settings;
    const identity = await this.#identities.find(invitation, id);
    return this.#models.predict(identity?.id ?? id ?? fileId, query, { ...own, ...format });
  }

  close(): Promise<void> {
    return this.#models.release();
  }

  async #connected<T>(
    patience: Patience,
    work: (context: Context) => Promise<T>,
    unnamed?: string,
  ): Promise<T> {
    const [settings, hooks, store] = [this.#settings, this.#hooks, this.#store];
    const { address, invitation, id, fileId } = settings;
    const control = new Control(this.#stopping.signal, (activity) => hooks.onProgress(activity));
    const retrying = new Retrying(address, patience, control.signal, () => control.waitOn("server"));
    try {
      let identity = await this.#identities.find(invitation, id);
      if (invitation) identity ??= await this.#identities.redeem(invitation, retrying);
      const name = identity?.id ?? id ?? fileId ?? unnamed;
      if (name === undefined)
        throw new InputError("a client whose data is not a file needs an id or an invitation");
      if (id && id !== name) control.warn(`the id is ${name}, as in the invitation, and not ${id}`);
      const signer = identity && (await this.#identities.signer(identity));
      const connection = new Connection({ address, signer }, checkId(name), retrying);
      return await work({ settings, hooks, store, models: this.#models, connection, control });
    } finally {
      await control.close();
    }
  }

  async #takePart(context: Context): Promise<void> {
    const { store, connection, control } = context;
    const name = nameFor(connection.address, connection.id);
    const lock = await store.lock(name, control.signal, () => control.waitOn("tab"));
    try {
      // The earlier instances have ended, since the lock was free. Without a lock, the server must wait and see.
      const earlier = (lock.isExclusive && (await store.get<string[]>(`instances/${name}`))) || [];
      await store.set(`instances/${name}`, [connection.instance, ...earlier].slice(0, REMEMBERED_INSTANCES));
      await control.startHeart(this.#startHeart, connection);
      await new Attendance(context, await Membership.load(context), earlier).run();
    } finally {
      await connection.leave();
      await lock.release();
    }
  }
}
