"""A credential: one PEM file with a private key, its certificate, and the authorities that it trusts."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from fedort.core.errors import InputError

PEM = serialization.Encoding.PEM
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Credential:
    """A loaded credential, with the PEM forms that gRPC takes."""

    path: Path
    key: PrivateKeyTypes
    certificate: x509.Certificate
    authorities: tuple[x509.Certificate, ...]

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a credential. The file's parts may come in any order."""
        key, certificates = read_key(path), read_certificates(path)
        own = [certificate for certificate in certificates if certificate.public_key() == key.public_key()]
        authorities = tuple(certificate for certificate in certificates if certificate not in own)
        if not own or not authorities:
            lacking = "the certificate of its authority" if own else "the certificate that goes with its key"
            raise InputError(f"{path}: not a whole credential: it lacks {lacking}; see fedort enroll")
        return cls(path, key, own[0], authorities)

    def check_dates(self) -> Self:
        """Raise unless the certificate is valid now."""
        if fault := self.date_fault:
            raise InputError(fault)
        return self

    @property
    def date_fault(self) -> str | None:
        """Why the certificate is not valid by this machine's clock, if it is not."""
        now, start = datetime.now(UTC), self.certificate.not_valid_before_utc
        if now > self.expiry:
            expired = f"the credential expired on {self.expiry:%Y-%m-%d}"
            return f"{self.path}: {expired}, and {clock_reading()}; if so, see fedort enroll --renew"
        if now < start:
            return f"{self.path}: the credential is valid only from {start:%Y-%m-%d}, and {clock_reading()}"
        return None

    @property
    def expiry(self) -> datetime:
        return self.certificate.not_valid_after_utc

    @property
    def name(self) -> str:
        return name_of(self.certificate)

    @property
    def key_pem(self) -> bytes:
        return key_pem(self.key)

    @property
    def chain_pem(self) -> bytes:
        return self.certificate.public_bytes(PEM) + self.authorities_pem

    @property
    def authorities_pem(self) -> bytes:
        return b"".join(certificate.public_bytes(PEM) for certificate in self.authorities)


def clock_reading() -> str:
    return f"this machine's clock says {datetime.now(UTC):%Y-%m-%d}. Check that it is right"


def name_of(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[-1].value) if names else ""


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def read_key(path: Path) -> PrivateKeyTypes:
    content = _read(path)
    try:
        return serialization.load_pem_private_key(content, password=None)
    except TypeError:
        raise InputError(f"{path}: the private key has a passphrase; remove it with openssl pkey") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path}: the file holds no private key in PEM form; see fedort enroll") from None


def read_certificates(path: Path) -> list[x509.Certificate]:
    content = _read(path)
    try:
        return x509.load_pem_x509_certificates(content)
    except ValueError:
        raise InputError(f"{path}: the file holds no certificate in PEM form; see fedort enroll") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
