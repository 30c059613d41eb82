"""`fedort enroll`: a folder with an authority, and the credentials that it has issued and revoked."""

import ipaddress
import re
import secrets
import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from fedort.core.errors import InputError, suggestion
from fedort.core.file_names import is_device
from fedort.core.files import lock, remove, replacing
from fedort.core.system import system
from fedort.enrollment.certificates import Authority, hosts_of
from fedort.wire.address import parse_url
from fedort.wire.credentials import PEM, key_pem, name_of, read_certificates, read_key
from fedort.wire.invitations import Invitation, digest_of, link_to
from fedort.wire.renewal import DAY_SECONDS
from fedort.wire.revocations import Revocations

_CA, _CA_KEY, _SERVER, _DEVICES = "ca.pem", "ca.key", "server.pem", "devices"
_ISSUED = "issued"  # devices' certificates without their keys, so that they can be revoked once handed out
_INVITED = "invited"  # a name for each invitation's serial number
_SECRET = 0o600
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NAME = re.compile(r"\w[\w.@+-]*")
_HOST = re.compile(r"(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def enroll(
    folder: Path,
    devices: Collection[str] = (),
    *,
    hosts: Collection[str] = (),
    invite: str | None = None,
    invitation_days: float = 7,
    revoke: Collection[str] = (),
    renew: bool = False,
    days: float = 730,
    ca: Path | None = None,
    ca_key: Path | None = None,
) -> Iterator[str]:
    """Issue and revoke credentials, and yield a line for each thing done. Valid ones are left alone.

    With `invite`, the address of the server's web port, each device gets a link in place of a file.
    """
    for name in devices:
        if not _NAME.fullmatch(name) or len(name.encode()) > 64:
            raise InputError(f"a device's name is up to 64 letters, digits and . @ + - _, unlike {name!r}")
    hosts = [_checked_host(host) for host in hosts]
    if invite is not None:
        hosts = [*hosts, _invited_to(invite, devices)]
    given = _read_authority(ca, ca_key or ca) if ca else None
    if ca_key and not ca:
        raise InputError("--ca-key needs --ca, the authority's certificate")
    if not (folder / _CA).exists():
        if revoke or (folder.is_dir() and {path.name for path in folder.iterdir()} - {"lock", _CA_KEY}):
            raise InputError(f"{folder}: fedort enroll did not make this folder: it has no {_CA}")
        if not folder.is_dir():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            system.enforce_private_mode(folder)

    with lock(folder / "lock"):  # or two commands at once could lose a revocation
        if not (folder / _CA).exists():
            yield _create_authority(folder, given)
        registry = _Registry(folder, given, days)
        yield from registry.revoke(revoke)
        yield from registry.certify_server(hosts, renew and not devices)
        for name in dict.fromkeys(devices):
            if invite is None:
                yield registry.certify_device(name, renew)
            else:
                yield f"{name}: {link_to(invite.strip(), registry.invite(name, invitation_days))}"


class _Registry:
    """An authority's folder, with the certificates that it has issued and revoked."""

    def __init__(self, folder: Path, given: Authority | None, days: float) -> None:
        if given is None and not (folder / _CA_KEY).exists():
            raise InputError(f"{folder}: the authority's key is not kept here; pass --ca and --ca-key")
        self._authority = given or _read_authority(folder / _CA, folder / _CA_KEY)
        if self._authority.chain[0] != read_certificates(folder / _CA)[0]:
            raise InputError(f"{folder}: the folder belongs to another authority than --ca")
        self._folder, self._days = folder, days
        self._revocations = Revocations(folder, self._authority.chain)
        self._listed = _listed(self._revocations)
        self._revoked = dict.fromkeys(self._revocations.recorded(), datetime.now(UTC)) | self._listed
        self._issued: dict[str, list[x509.Certificate]] = {}
        for path in sorted((folder / _ISSUED).glob("*.pem")):
            certificate = read_certificates(path)[0]
            self._issued.setdefault(name_of(certificate), []).append(certificate)
        self._invited: dict[str, list[int]] = {}
        for path in (folder / _INVITED).glob("*.txt"):
            self._invited.setdefault(path.read_text(encoding="utf-8").strip(), []).append(int(path.stem))

    def revoke(self, names: Collection[str]) -> Iterator[str]:
        """Revoke these devices, and put back whatever the list has lost."""
        path, lost = self._revocations.list_path, self._revoked.keys() - self._listed.keys()
        for name in names:
            if name not in (known := [*self._issued, *self._invited]):
                raise InputError(f"{self._folder}: no device is named {name}; {suggestion(name, known)}")
            certified = (certificate.serial_number for certificate in self._issued.get(name, ()))
            for serial in (*certified, *self._invited.get(name, ())):
                self._revoked.setdefault(serial, datetime.now(UTC))
        if names or lost:
            _write(path, self._authority.revoke(self._revoked).public_bytes(PEM))
        self._revocations.record(self._revoked)
        if lost:
            yield f"{path}: written again, with the revocations that it had lost"
        for name in names:
            remove(self._folder / _DEVICES / f"{name}.pem")
            yield f"{path}: revoked {name}"

    def certify_server(self, hosts: Collection[str], renew: bool) -> Iterator[str]:
        path = self._folder / _SERVER
        before = read_certificates(path)[0] if path.exists() else None
        known = hosts_of(before) if before else list(_LOOPBACK)
        if renew or not (before and self._is_good(before) and set(hosts) <= set(known)):
            hosts = list(dict.fromkeys([*hosts, *known]))
            yield f"{self._issue(path, 'fedort server', hosts)}, for the server at {', '.join(hosts)}"

    def certify_device(self, name: str, renew: bool) -> str:
        path = self._folder / _DEVICES / f"{name}.pem"
        if not renew and any(map(self._is_good, self._issued.get(name, ()))):
            return f"{path}: {name} is enrolled already; --renew issues another credential"
        if system.HAS_DEVICE_NAMES and is_device(name):
            raise InputError(f"Windows cannot have a file named {path.name}; choose another name")
        if twins := [
            other for other in self._issued if other != name and other.casefold() == name.casefold()
        ]:
            raise InputError(f"{name} and {twins[0]} would be one file on some systems; choose another name")
        return self._issue(path, name, ())

    def invite(self, name: str, days: float) -> str:
        """A new invitation's text. Only its serial number is kept, by which it and its key can be revoked."""
        serial, expires = secrets.token_bytes(16), round(time.time() + days * DAY_SECONDS)
        invitation = Invitation(name, serial, expires, self._days, digest_of(self._authority.chain[0]))
        _write(self._folder / _INVITED / f"{invitation.serial}.txt", f"{name}\n".encode())
        return invitation.signed(self._authority.key)

    def _is_good(self, certificate: x509.Certificate) -> bool:
        in_date = datetime.now(UTC) < certificate.not_valid_after_utc
        return in_date and certificate.serial_number not in self._revoked

    def _issue(self, path: Path, name: str, hosts: Collection[str]) -> str:
        key, certificate = self._authority.issue(name, self._days, hosts)
        if not hosts:  # first, so that no credential exists which cannot be revoked
            _write(
                self._folder / _ISSUED / f"{certificate.serial_number:x}.pem", certificate.public_bytes(PEM)
            )
            self._issued.setdefault(name, []).append(certificate)
        chain = b"".join(link.public_bytes(PEM) for link in (certificate, *self._authority.chain))
        _write(path, key_pem(key) + chain, _SECRET)
        return f"{path}: valid until {certificate.not_valid_after_utc:%Y-%m-%d}"


def _invited_to(url: str, devices: Collection[str]) -> str:
    """The host in the address that invitations lead to."""
    parts, address = parse_url(url, "--invite")
    if not devices:
        raise InputError("--invite needs the names of the devices: fedort enroll NAME... --invite URL")
    if parts.query or parts.fragment or not (parts.scheme == "https" or address.is_loopback):
        raise InputError(
            f"--invite {url}: beyond loopback a browser needs https://, and the address has no ? or #"
        )
    return _checked_host(address.host)


def _listed(revocations: Revocations) -> dict[int, datetime]:
    """The list's entries, or none if it is unusable and the record can replace it."""
    try:
        return revocations.listed()
    except InputError as error:
        if revocations.recorded():
            return {}
        raise InputError(f"{error}. Restore it, or delete it and --revoke the same devices again") from None


def _create_authority(folder: Path, given: Authority | None) -> str:
    authority = given or Authority.create()
    if not given:  # an existing authority's key stays where its owners keep it
        _write(folder / _CA_KEY, key_pem(authority.key), _SECRET)
    _write(folder / _CA, b"".join(link.public_bytes(PEM) for link in authority.chain))
    return f"{folder / _CA}: " + ("your authority" if given else f"a new authority; keep {_CA_KEY} secret")


def _read_authority(certificates: Path, key_file: Path) -> Authority:
    key = read_key(key_file)
    chain = sorted(read_certificates(certificates), key=lambda link: link.public_key() != key.public_key())
    if chain[0].public_key() != key.public_key():
        raise InputError(f"{key_file}: this is not the key of {certificates}")
    if not any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in chain[0].extensions):
        raise InputError(f"{certificates}: this certificate is not an authority's")
    if not any(link.issuer == link.subject for link in chain):
        raise InputError(f"{certificates}: append the certificates above this one, up to the root")
    return Authority(key, tuple(chain))


def _checked_host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if not _HOST.fullmatch(text.lower()):
            raise InputError(
                f"--host {text}: give a name in ASCII or an IP address, without a port"
            ) from None
        return text.lower()


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path, mode) as file:
        file.write(content)
