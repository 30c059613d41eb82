/** The newest model that has reached a device. It is stored whole, so that predicting needs no server. */

import { type Index, Manifest } from "../core/bundle.ts";
import { FedortError } from "../core/errors.ts";
import { interpret, readQuery, type Schema, type Source, type TextFormat } from "../data/index.ts";
import { scoresOf } from "../engine/evaluator.ts";
import { Graph } from "../engine/graph.ts";
import { nameFor, prune, type Store } from "../store/store.ts";
import type { Model, Predicted } from "./api.ts";

/** What stays the same from round to round. */
export interface Predictor {
  readonly graph: Uint8Array;
  readonly constants: Uint8Array;
  readonly index: Index;
}

export interface KeptModel {
  readonly model: Model;
  readonly weights: Float32Array;
  readonly schema: Schema;
  readonly format: TextFormat;
  /** The name under which its Predictor is stored. */
  readonly predictor: string;
}

/** The models of one server's clients, each of which may have personal parameters. */
export class Models {
  readonly #store: Store;
  readonly #server: string;
  #loaded: { readonly name: string; readonly graph: Graph; readonly index: Index } | undefined;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(store: Store, address: string) {
    this.#store = store;
    this.#server = `models/${nameFor(address)}/`;
  }

  newest(id: string): Promise<KeptModel | undefined> {
    return this.#store.get(`${this.#home(id)}newest`);
  }

  /** Replace a client's model. `fetch` is called unless its predictor is stored already. */
  async keep(id: string, kept: KeptModel, fetch: () => Promise<Predictor>): Promise<void> {
    const [store, home] = [this.#store, this.#home(id)];
    const [newest, key] = [`${home}newest`, home + kept.predictor];
    if ((await store.keys(key)).length === 0) await store.set(key, await fetch());
    await this.#inTurn(async () => {
      await store.set(newest, kept);
      await prune(store, home, [newest, key]);
      if ((await this.#lastId()) !== id) await store.set(`${this.#server}last`, id);
    });
  }

  /** Predict with a client's model, or without an id with that of the client that last kept one. */
  predict(client: string | undefined, query: Source, format: TextFormat): Promise<Predicted> {
    return this.#inTurn(async () => {
      const id = client ?? (await this.#lastId()) ?? "";
      const kept = await this.newest(id);
      if (!kept) throw new FedortError("no model has come from the server yet; run a client with keepModel");
      const { model, weights, schema } = kept;
      const { graph, index } = await this.#load(id, kept.predictor);
      const inputs = await readQuery(query, schema, index.signature, { ...kept.format, ...format });
      const bundle = { index, manifest: new Manifest(index.manifest.parameters) };
      const [scores, what] = [await scoresOf({ graph, bundle, weights }, inputs), index.prediction];
      const hasAnswers = what && what.kind !== "tokens" && (!what.is_dense || what.kind === "values");
      return { model, scores, ...(hasAnswers && { answers: interpret(scores, what, schema) }) };
    });
  }

  release(): Promise<void> {
    return this.#inTurn(() => this.#unload());
  }

  async #load(id: string, name: string): Promise<{ graph: Graph; index: Index }> {
    if (this.#loaded?.name !== name) {
      await this.#unload();
      const stored = await this.#store.get<Predictor>(this.#home(id) + name);
      if (!stored) throw new FedortError("the stored model has no graph; run the client to fetch it again");
      const { graph, constants, index } = stored;
      this.#loaded = { name, index, graph: await Graph.load(graph, constants, index.optimize) };
    }
    return this.#loaded;
  }

  async #unload(): Promise<void> {
    await this.#loaded?.graph.release();
    this.#loaded = undefined;
  }

  /** One at a time, so that no prediction loses its graph half way. */
  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work, work);
    this.#queue = result;
    return result;
  }

  #lastId(): Promise<string | undefined> {
    return this.#store.get(`${this.#server}last`);
  }

  #home(id: string): string {
    return `${this.#server}${nameFor(id)}/`;
  }
}
