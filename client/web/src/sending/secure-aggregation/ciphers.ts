/** The primitives: X25519, HKDF-SHA256, ChaCha20 for masks, and ChaCha20-Poly1305 for shares. */

import { chacha20, chacha20poly1305 } from "@noble/ciphers/chacha.js";
import { x25519 } from "@noble/curves/ed25519.js";
import { hkdf } from "@noble/hashes/hkdf.js";
import { sha256 } from "@noble/hashes/sha2.js";
import { concatBytes, randomBytes, utf8ToBytes } from "@noble/hashes/utils.js";

export const KEY_BYTES = 32;

const NONCE = new Uint8Array(12); // each key is used once

/** An X25519 key pair. */
export class KeyPair {
  readonly secret: Uint8Array;
  readonly public: Uint8Array;

  constructor(secret: Uint8Array = randomBytes(KEY_BYTES)) {
    this.secret = secret;
    this.public = x25519.getPublicKey(secret);
  }

  /** Gives the key that is shared with a peer for each purpose. Throws for a public key of low order. */
  agree(peer: Uint8Array): (purpose: string) => Uint8Array {
    const shared = x25519.getSharedSecret(this.secret, peer);
    return (purpose) => hkdf(sha256, shared, undefined, utf8ToBytes(`fedort ${purpose}`), KEY_BYTES);
  }
}

/** A hash of the seed, by which the server can tell whether shares gave it the true one. */
export function commitment(seed: Uint8Array): Uint8Array {
  return sha256(concatBytes(utf8ToBytes("fedort seed"), seed));
}

export function seal(key: Uint8Array, content: Uint8Array): Uint8Array {
  return chacha20poly1305(key, NONCE).encrypt(content);
}

/** Throws if the content was altered. */
export function unseal(key: Uint8Array, content: Uint8Array): Uint8Array {
  return chacha20poly1305(key, NONCE).decrypt(content);
}

/** Fill a buffer with the key's stream, and return it. */
export function fillWithMask(key: Uint8Array, buffer: Uint8Array): Uint8Array {
  return chacha20(key, NONCE, buffer.fill(0), buffer);
}
