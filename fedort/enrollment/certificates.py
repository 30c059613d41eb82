"""Issuing certificates and revocation lists."""

import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

_AUTHORITY_DAYS = 20 * 365
_CLOCK_SLACK = timedelta(days=1)  # a device's clock may be behind
_USAGES = """digital_signature content_commitment key_encipherment data_encipherment key_agreement
key_cert_sign crl_sign encipher_only decipher_only"""

Key = ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class Authority:
    """A certificate authority: its key, and its chain of certificates."""

    key: Any
    chain: tuple[x509.Certificate, ...]  # its own certificate first

    @classmethod
    def create(cls) -> Self:
        key, name = _new_key(), _name(f"fedort authority {x509.random_serial_number() % 16**8:08x}")
        builder = (
            _builder(name, key, name, _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage("key_cert_sign", "crl_sign"), critical=True)
        )
        return cls(key, (builder.sign(key, hashes.SHA256()),))

    def issue(self, name: str, days: float, hosts: Iterable[str] = ()) -> tuple[Key, x509.Certificate]:
        """Issue a key and certificate: a server's if there are hosts. Neither kind can pass for the other."""
        key, addresses = _new_key(), [_host(host) for host in hosts]
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if addresses else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            _builder(_name(name), key, self.chain[0].subject, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage("digital_signature"), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .add_extension(self._identifier(), critical=False)
        )
        if addresses:
            builder = builder.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        return key, builder.sign(self.key, self._hash())

    def revoke(self, serials: Mapping[int, datetime]) -> x509.CertificateRevocationList:
        """A signed revocation list of these serial numbers."""
        now = datetime.now(UTC)
        entries = [x509.RevokedCertificateBuilder(serial, date).build() for serial, date in serials.items()]
        until = now + timedelta(days=_AUTHORITY_DAYS)
        builder = x509.CertificateRevocationListBuilder(self.chain[0].subject, now, until, [], entries)
        return builder.sign(self.key, self._hash())

    def _hash(self) -> hashes.SHA256 | None:
        return hashes.SHA256() if isinstance(self.key, rsa.RSAPrivateKey | Key) else None

    def _identifier(self) -> x509.AuthorityKeyIdentifier:
        try:
            own = self.chain[0].extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value
        except x509.ExtensionNotFound:
            return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own)


def hosts_of(certificate: x509.Certificate) -> list[str]:
    found = [e.value for e in certificate.extensions if isinstance(e.value, x509.SubjectAlternativeName)]
    return [str(host.value) for hosts in found for host in hosts]


def _new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _host(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        return x509.DNSName(text)


def _usage(*allowed: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{usage: usage in allowed for usage in _USAGES.split()})


def _builder(subject: x509.Name, key: Key, issuer: x509.Name, days: float) -> x509.CertificateBuilder:
    now, serial = datetime.now(UTC), x509.random_serial_number()
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, now - _CLOCK_SLACK, now + timedelta(days=days)
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
