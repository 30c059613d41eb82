/** Connect over `fetch`, with each request signed if the device has a key. */

import { base64Encode } from "@bufbuild/protobuf/wire";
import type { Transport } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { bytesToHex, concatBytes, randomBytes, utf8ToBytes } from "@noble/hashes/utils.js";
import { SIGNING } from "../store/store.ts";

/** Where the server is, and how to sign for it. It can be sent to another thread. */
export interface Route {
  readonly address: string;
  readonly signer?: Signer;
}

export interface Signer {
  readonly keyId: string;
  readonly key: CryptoKey;
}

const UNAVAILABLE = 503;

export function transportFor({ address, signer }: Route): Transport {
  return createConnectTransport({
    baseUrl: address,
    useBinaryFormat: true,
    fetch: signer && signing(signer),
  });
}

function signing({ keyId, key }: Signer): typeof fetch {
  let latest = "";

  async function send(url: string, init: RequestInit | undefined, challenge: string): Promise<Response> {
    const [method, nonce] = [url.slice(url.lastIndexOf("/") + 1), bytesToHex(randomBytes(16))];
    const head = utf8ToBytes(`fedort request\n${method}\n${challenge}\n${nonce}\n`);
    const body = init?.body as Uint8Array; // as the binary format always has it
    const signature = new Uint8Array(await crypto.subtle.sign(SIGNING, key, concatBytes(head, body)));
    const headers = new Headers(init?.headers);
    headers.set("fedort-signature", [keyId, challenge, nonce, base64Encode(signature, "url")].join("."));
    const response = await fetch(url, { ...init, headers });
    latest = response.headers.get("fedort-challenge") ?? latest;
    return response;
  }

  return async (url, init) => {
    const used = latest;
    const response = await send(String(url), init, used);
    if (response.status !== UNAVAILABLE || latest === used) return response;
    await response.body?.cancel();
    return send(String(url), init, latest); // the challenge was missing or stale
  };
}
