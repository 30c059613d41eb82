"""Which credentials are revoked: the signed list, and a record that shows when the list has been lost."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from cryptography import x509

from fedort.core.errors import InputError
from fedort.core.system import system


class Revocations:
    """The revocations in the folder of a server's credential.

    `list_path` is the authority's certificate revocation list. `record_path` is a folder with an empty file
    for each serial number that the list has ever held. It only grows, so writers need no lock.
    """

    def __init__(self, folder: Path, authorities: Iterable[x509.Certificate]) -> None:
        self.list_path, self.record_path = folder / "revoked.crl", folder / "revocations"
        self._authorities = tuple(authorities)

    def listed(self) -> dict[int, datetime]:
        """The list's serial numbers and dates. It may be absent only while nothing is on record."""
        if not os.path.lexists(self.list_path) and not self.recorded():
            return {}
        try:
            return self._parse(self.list_path.read_bytes())
        except OSError as error:
            raise InputError(f"{self.list_path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, x509.InvalidVersion):
            raise InputError(
                f"{self.list_path}: not a certificate revocation list, or a damaged one"
            ) from None

    def recorded(self) -> set[int]:
        """The serial numbers that the list has ever held."""
        paths = self.record_path.iterdir() if self.record_path.exists() else ()
        return {int(path.name) for path in paths if path.name.isdecimal()}

    def record(self, serials: Iterable[int]) -> None:
        if new := set(serials) - self.recorded():
            self.record_path.mkdir(exist_ok=True)
            for serial in new:
                (self.record_path / str(serial)).touch()
            system.sync(self.record_path)
            system.sync(self.record_path.parent)

    def _parse(self, content: bytes) -> dict[int, datetime]:
        crl = (x509.load_pem_x509_crl if b"-----BEGIN" in content else x509.load_der_x509_crl)(content)
        # The signature shows damage. It cannot be checked if only the devices' files hold the issuer.
        keys: list[Any] = [link.public_key() for link in self._authorities if link.subject == crl.issuer]
        if keys and not any(map(crl.is_signature_valid, keys)):
            raise ValueError("the signature is wrong")
        return {entry.serial_number: entry.revocation_date_utc for entry in crl}
