"""The primitives: X25519, HKDF-SHA256, ChaCha20 for masks, and ChaCha20-Poly1305 for shares."""

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedort.core.arrays import Array
from fedort.secure_aggregation.phases import KEY_BYTES

_CHUNK_BYTES = 2**16  # every mask passes over one chunk while that is in cache
_NONCE = bytes(12)  # each key seals one message


class KeyPair:
    """An X25519 key pair."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes, purpose: str) -> bytes:
        """Derive a shared key for one purpose. Raises ValueError for a public key of low order."""
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(public))
        return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"fedort {purpose}".encode()).derive(shared)


def commitment(seed: bytes) -> bytes:
    """A hash of the seed, by which the server can tell whether shares gave it the true one."""
    return hashlib.sha256(b"fedort seed" + seed).digest()


def seal(key: bytes, content: bytes) -> bytes:
    return ChaCha20Poly1305(key).encrypt(_NONCE, content, None)


def unseal(key: bytes, content: bytes) -> bytes:
    return ChaCha20Poly1305(key).decrypt(_NONCE, content, None)


def add_words(total: Array, other: Array, narrow: int) -> None:
    """Add `other` to `total` with wrap-around. Both are bytes: `narrow` 32-bit words, then 64-bit ones."""
    for part, kind in (slice(4 * narrow), "<u4"), (slice(4 * narrow, None), "<u8"):
        words = total[part].view(kind)
        words += other[part].view(kind)


def apply_masks(content: Array, narrow: int, masks: Iterable[tuple[bytes, bool]]) -> None:
    """For each key, add its stream to the words if the flag is set, and otherwise subtract it."""
    streams = [
        (Cipher(ChaCha20(key, bytes(16)), mode=None).encryptor(), np.add if adds else np.subtract)
        for key, adds in masks
    ]
    zeros, scratch = memoryview(bytes(_CHUNK_BYTES)), np.empty(_CHUNK_BYTES, np.uint8)
    for part, kind in (content[: 4 * narrow], "<u4"), (content[4 * narrow :], "<u8"):
        for at in range(0, len(part), _CHUNK_BYTES):
            words = part[at : at + _CHUNK_BYTES].view(kind)
            blank, mask = zeros[: words.nbytes], scratch[: words.nbytes].view(kind)
            for stream, operation in streams:
                stream.update_into(blank, scratch.data)
                operation(words, mask, out=words)
