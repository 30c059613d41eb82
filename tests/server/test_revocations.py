"""Whatever happens to the revocation list, a revoked device stays out."""

import re
import shutil

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

import fedort
from fedort.enrollment.enroll import enroll
from fedort.server.revoked import Revoked
from fedort.wire.credentials import Credential
from tests.server.test_trust import tls
from tests.support.devices import Device, status_of

MISHAPS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-60]),
    "unreadable": pytest.param(
        lambda path: (path.unlink(), path.symlink_to(path.name)), marks=pytest.mark.posix("symbolic links")
    ),
}


@pytest.fixture
def office(tmp_path):
    list(enroll(tmp_path / "office", ["ada", "bob", "cyd"]))
    return tmp_path / "office"


def revoke(office, name):
    """The serial number of the credential that is revoked."""
    serial = Credential.load(office / "devices" / f"{name}.pem").certificate.serial_number
    list(enroll(office, revoke=[name]))
    return serial


def start(folder):
    return Revoked(Credential.load(folder / "server.pem"))


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_a_server_does_not_start_until_enroll_has_written_the_list_again(serve, office, mishap):
    bob, ada = tls(office, "bob"), tls(office, "ada")
    revoke(office, "bob")
    mishap(office / "revoked.crl")
    with pytest.raises(fedort.InputError, match=r"office.revoked\.crl: .* run fedort enroll"):
        serve(credential=office / "server.pem")
    assert "written again" in "".join(enroll(office))
    server = serve(credential=office / "server.pem")
    assert status_of(Device(server.address, "bob", tls=bob).describe)[0] == "UNAUTHENTICATED"
    assert Device(server.address, "ada", tls=ada).describe()


@pytest.mark.parametrize("mishap", MISHAPS.values(), ids=MISHAPS)
def test_revoking_another_device_after_a_mishap_keeps_the_first_on_the_list(office, mishap):
    first = revoke(office, "bob")
    mishap(office / "revoked.crl")
    second = revoke(office, "cyd")
    shutil.rmtree(office / "revocations")
    assert first in (revoked := start(office)) and second in revoked


def test_a_server_that_was_given_only_the_list_notices_its_loss(office, tmp_path):
    """This is also what a folder from release 1 looks like."""
    serial = revoke(office, "bob")
    for name in "server.pem", "revoked.crl":
        shutil.copy(office / name, tmp_path)
    running = start(tmp_path)
    (tmp_path / "revoked.crl").unlink()
    assert serial in running
    with pytest.raises(fedort.InputError, match=re.escape(f"remove both it and {tmp_path / 'revocations'}")):
        start(tmp_path)
    shutil.rmtree(tmp_path / "revocations")
    assert serial not in start(tmp_path)


def test_an_older_list_readmits_nobody(office):
    revoke(office, "bob")
    older, running = (office / "revoked.crl").read_bytes(), start(office)
    serial = revoke(office, "cyd")
    (office / "revoked.crl").write_bytes(older)
    assert serial in running and serial in start(office)


def test_enroll_starts_the_record_from_a_list_and_cannot_mend_one_without_it(office):
    serial = revoke(office, "bob")
    shutil.rmtree(office / "revocations")
    sound = (office / "revoked.crl").read_bytes()
    (office / "revoked.crl").write_bytes(b"")
    with pytest.raises(fedort.InputError, match=r"revoked\.crl: .* Restore it, or delete it and --revoke"):
        list(enroll(office))
    (office / "revoked.crl").write_bytes(sound)
    assert list(enroll(office)) == []
    (office / "revoked.crl").unlink()
    list(enroll(office))
    assert serial in start(office)


def test_a_flipped_bit_in_the_list_is_refused_or_harmless(office):
    serial, credential = revoke(office, "bob"), Credential.load(office / "server.pem")
    sound = x509.load_pem_x509_crl((office / "revoked.crl").read_bytes()).public_bytes(Encoding.DER)
    for at in range(len(sound)):
        shutil.rmtree(office / "revocations", ignore_errors=True)
        (office / "revoked.crl").write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        try:
            assert serial in Revoked(credential)
        except fedort.InputError as error:
            assert "revoked.crl" in str(error)
