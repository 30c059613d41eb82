/** Who a device is to a server: a key that it has registered by invitation. */

import { createClient } from "@connectrpc/connect";
import { InputError } from "../core/errors.ts";
import { Enrollment } from "../gen/federation_pb.ts";
import { nameFor, type Store } from "../store/store.ts";
import type { Retrying } from "./retrying.ts";
import { type Signer, transportFor } from "./transport.ts";

export interface Identity {
  readonly id: string;
  readonly keyId: string;
  /** The name of its keys in the store, which follows from the invitation. */
  readonly keys: string;
}

/** The identities that a device has with one server. */
export class Identities {
  readonly #store: Store;
  readonly #address: string;
  readonly #key: string;

  constructor(store: Store, address: string) {
    this.#store = store;
    this.#address = address;
    this.#key = `identities/${nameFor(address)}`;
  }

  /** The one from this invitation, or else the newest with this id, or with neither the newest of all. */
  async find(invitation?: string, id?: string): Promise<Identity | undefined> {
    const all = await this.#all();
    if (invitation) return all.find(({ keys }) => keys === keysFor(invitation));
    return all.find((identity) => identity.id === (id ?? identity.id));
  }

  async redeem(invitation: string, retrying: Retrying): Promise<Identity> {
    if (!crypto.subtle)
      throw new InputError("an invitation needs an https:// page, where a browser can make a key");
    // The key is stored first. If the answer is lost, only the same key can use the invitation again.
    const keys = keysFor(invitation);
    const pair = await this.#store.signingKeys(keys);
    const publicKey = new Uint8Array(await crypto.subtle.exportKey("raw", pair.publicKey));
    const service = createClient(Enrollment, transportFor({ address: this.#address }));
    const { clientId, keyId } = await retrying.call((options) =>
      service.redeem({ invitation, publicKey }, options),
    );
    const identity = { id: clientId, keyId, keys };
    await this.#store.set(this.#key, [identity, ...(await this.#all())]);
    return identity;
  }

  async signer({ keyId, keys }: Identity): Promise<Signer> {
    return { keyId, key: (await this.#store.signingKeys(keys)).privateKey };
  }

  async #all(): Promise<Identity[]> {
    return (await this.#store.get<Identity[]>(this.#key)) ?? [];
  }
}

/** It goes by the part before the signature, so a link that was pasted with a full stop has the same keys. */
function keysFor(invitation: string): string {
  return `keys/${nameFor(invitation.split(".")[0])}`;
}
