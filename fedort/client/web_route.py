"""The way to a server's web port, for a device that has a link: its key, and whom it trusts."""

import http.client
import socket
import ssl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fedort.client.route import Route
from fedort.client.web_channel import WebChannel
from fedort.core.errors import InputError
from fedort.core.files import lock, replacing
from fedort.wire.address import parse_url
from fedort.wire.credentials import PEM, Credential, key_pem, read_key
from fedort.wire.invitations import Invitation, digest_of, in_link
from fedort.wire.signatures import CURVE

_SECONDS = 30.0  # to connect
_LARGEST_AUTHORITY = 2**20


@dataclass(frozen=True)
class WebRoute(Route):
    """With an `invitation`, the device makes its key in the folder `keys`, and the key never leaves it."""

    speaks_grpc = False
    path: str = ""
    is_encrypted: bool = True
    invitation: str | None = None
    keys: Path = Path()

    @classmethod
    def to(cls, link: str, proxy: str | None, insecure: bool, keys: Path) -> Self:
        parts, address = parse_url(link, "the server")
        if not (parts.scheme == "https" or address.is_loopback or insecure):
            raise InputError(
                f"http://{address} would not be encrypted; use https://, or --insecure on a trusted network"
            )
        return cls(address, None, proxy, parts.path.rstrip("/"), parts.scheme == "https", in_link(link), keys)

    def name(self) -> str | None:
        return Invitation.read(self.invitation).name if self.invitation else None

    def channel(self, credential: Credential | None) -> Any:
        return WebChannel(
            self._open, self.address, self.path, (self.invitation, self._key) if self.invitation else None
        )

    @cached_property
    def _key(self) -> ec.EllipticCurvePrivateKey:
        """It is on disk before it is registered, so that a crash cannot waste the invitation."""
        assert self.invitation
        path = self.keys / f"{Invitation.read(self.invitation).serial}.key"
        self.keys.mkdir(parents=True, exist_ok=True)
        with lock(self.keys / "lock"):
            if not path.exists():
                with replacing(path, 0o600) as file:
                    file.write(key_pem(ec.generate_private_key(CURVE)))
        if not isinstance(key := read_key(path), ec.EllipticCurvePrivateKey):
            raise InputError(f"{path}: this is not the key that fedort made")
        return key

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _open(self) -> socket.socket:
        """A connection to a server that the system trusts, or else the invitation's authority."""
        if not self.is_encrypted:
            return self.connect(_SECONDS)
        try:
            return self._secured(self._trust)
        except ssl.SSLCertVerificationError:
            if not (authority := self.invitation and self._authority(Invitation.read(self.invitation))):
                raise
        self._trust.load_verify_locations(cadata=authority)
        self._trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may not be a root
        return self._secured(self._trust)

    def _secured(self, context: ssl.SSLContext) -> socket.socket:
        return context.wrap_socket(self.connect(_SECONDS), server_hostname=self.address.host.strip("[]"))

    def _authority(self, invitation: Invitation) -> str | None:
        """Fetch it from a server that is not yet trusted. Only the invitation's digest vouches for it."""
        (anyone := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).check_hostname = False
        anyone.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPConnection(str(self.address))
        with self._secured(anyone) as connection.sock:
            connection.request("GET", f"{self.path}/ca.pem")
            content = connection.getresponse().read(_LARGEST_AUTHORITY)
        try:
            offered = x509.load_pem_x509_certificates(content)
        except ValueError:
            return None
        return next(
            (a.public_bytes(PEM).decode() for a in offered if digest_of(a) == invitation.authority), None
        )
