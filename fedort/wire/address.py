"""Parses HOST:PORT, and refuses an unprotected address beyond loopback unless the user allows it."""

import ipaddress
from dataclasses import dataclass
from typing import Self
from urllib.parse import SplitResult, urlsplit

from fedort.core.errors import InputError


@dataclass(frozen=True)
class Address:
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, anywhere: bool) -> Self:
        host, _, port = text.strip().rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and int(port) < 2**16):
            shown = text.partition("#")[0]  # what follows may be an invitation
            raise InputError(f"{shown!r} is not an address; write HOST:PORT, such as 127.0.0.1:8080")
        address = cls(host, int(port))
        if not (address.is_loopback or anywhere):
            raise InputError(
                f"{address} is not a loopback address, and the connection would be neither encrypted nor "
                "authenticated; pass a --credential from fedort enroll, or --insecure on a trusted network"
            )
        return address

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def taken(self) -> InputError:
        """The error for a failure to listen here."""
        return InputError(
            f"cannot listen on {self}: the port is in use, or the address is not this machine's"
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def parse_url(text: str, what: str) -> tuple[SplitResult, Address]:
    """The parts of a web address, and its host and port."""
    try:
        parts = urlsplit(text.strip())
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.hostname.isascii()
            and not parts.username
        ):
            return parts, Address(f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname, port)
    except (ValueError, KeyError):
        pass
    shown = text.partition("#")[0]
    raise InputError(
        f"{what}: {shown!r} is not a web address in ASCII; write one such as https://fl.example.org"
    )
