"""An invitation: a text, signed by the authority, that lets one device register one key.

A server needs no list of them. It checks the signature, and keeps only those that have been used.
"""

import base64
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Self
from urllib.parse import parse_qs, urlsplit

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

from fedort.core.errors import InputError

_PURPOSE = b"fedort invitation\n"  # so that no other signature of the authority's can pass for one
_DAMAGED = "the invitation is damaged; copy the whole link"


class Invitation(msgspec.Struct, frozen=True, array_like=True):
    """What an invitation says."""

    name: str
    serial_bytes: Annotated[
        bytes, msgspec.Meta(max_length=16)
    ]  # random. It is revoked as a certificate's serial number is
    expires: int  # in seconds since 1970
    days: float  # for which the registered key is then valid
    authority: bytes  # its certificate's digest, by which a device can trust a server that it has certified

    @property
    def serial(self) -> int:
        return int.from_bytes(self.serial_bytes)

    def signed(self, key: Any) -> str:
        content = msgspec.msgpack.encode(self)
        return f"{to_text(content)}.{to_text(key.sign(_PURPOSE + content, *_scheme(key.public_key())))}"

    @classmethod
    def read(cls, text: str) -> Self:
        """What the text claims, which nobody has checked."""
        try:
            return msgspec.msgpack.decode(from_text(text.partition(".")[0]), type=cls)
        except (ValueError, msgspec.DecodeError):
            raise InputError(_DAMAGED) from None

    @classmethod
    def verified(cls, text: str, authorities: Iterable[x509.Certificate]) -> Self:
        invitation, (content, _, signature) = cls.read(text), text.partition(".")
        keys: list[Any] = [a.public_key() for a in authorities if digest_of(a) == invitation.authority]
        for key in keys:
            with suppress(InvalidSignature, ValueError):
                key.verify(from_text(signature), _PURPOSE + from_text(content), *_scheme(key))
                return invitation
        raise InputError(_DAMAGED if keys else "the invitation is for another server")


def link_to(url: str, text: str) -> str:
    """A browser sends no part of a link after the #, so the invitation stays out of a proxy's log."""
    return f"{url.rstrip('/')}/#invitation={text}"


def in_link(link: str) -> str | None:
    return parse_qs(urlsplit(link).fragment).get("invitation", [None])[0]


def digest_of(authority: x509.Certificate) -> bytes:
    return hashlib.sha256(authority.tbs_certificate_bytes).digest()[:20]


def to_text(content: bytes) -> str:
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


def from_text(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def _scheme(public_key: Any) -> tuple[Any, ...]:
    """The arguments with which a key of this kind signs."""
    if isinstance(public_key, rsa.RSAPublicKey):
        return padding.PKCS1v15(), hashes.SHA256()
    return (ec.ECDSA(hashes.SHA256()),) if isinstance(public_key, ec.EllipticCurvePublicKey) else ()
