"""The signature by which a device that has no certificate vouches for each request."""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from fedort.wire.invitations import from_text, to_text

SIGNATURE, CHALLENGE = "fedort-signature", "fedort-challenge"  # the headers
CURVE = ec.SECP256R1()

_FORM = re.compile(r"([0-9]{1,50})\.([0-9a-f]{0,64})\.([0-9a-f]{32})\.([\w-]{86})", re.ASCII)
_OF_A_DIGEST = ec.ECDSA(utils.Prehashed(hashes.SHA256()))


@dataclass(frozen=True)
class Signature:
    """The parts of the header."""

    key_id: int
    challenge: str
    nonce: str
    value: bytes = b""  # r and s, as WebCrypto gives them

    @classmethod
    def parse(cls, header: str) -> Self | None:
        found = _FORM.fullmatch(header)
        return cls(int(found[1]), found[2], found[3], from_text(found[4])) if found else None

    @classmethod
    def of(
        cls, key: ec.EllipticCurvePrivateKey, key_id: int, challenge: str, method: str, body: bytes
    ) -> Self:
        unsigned = cls(key_id, challenge, secrets.token_hex(16))
        (digest := unsigned.begin_digest(method)).update(body)
        r, s = utils.decode_dss_signature(key.sign(digest.digest(), _OF_A_DIGEST))
        return replace(unsigned, value=r.to_bytes(32) + s.to_bytes(32))

    def __str__(self) -> str:
        return f"{self.key_id}.{self.challenge}.{self.nonce}.{to_text(self.value)}"

    def begin_digest(self, method: str) -> "hashlib._Hash":
        """The hash of what is signed, up to the body."""
        return hashlib.sha256(f"fedort request\n{method}\n{self.challenge}\n{self.nonce}\n".encode())

    def is_by(self, key: ec.EllipticCurvePublicKey, digest: bytes) -> bool:
        r, s = int.from_bytes(self.value[:32]), int.from_bytes(self.value[32:])
        try:
            key.verify(utils.encode_dss_signature(r, s), digest, _OF_A_DIGEST)
        except InvalidSignature:
            return False
        return True
