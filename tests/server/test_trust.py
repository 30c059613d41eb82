"""TLS and credentials, on a real server."""

import os
import shutil
import subprocess

import grpc
import pytest
from cryptography import x509

import fedort
from fedort.enrollment.certificates import Authority
from fedort.enrollment.enroll import enroll
from fedort.store.run import read_checkpoint
from fedort.wire.credentials import PEM, Credential, key_pem, read_certificates, read_key
from tests.support.commands import eventually
from tests.support.devices import Device, assert_only_counts, leased, status_of
from tests.support.federation import assert_same_weights
from tests.support.permissions import is_private


@pytest.fixture
def office(tmp_path):
    list(enroll(tmp_path / "office", ["ada", "bob", "localhost"]))
    return tmp_path / "office"


@pytest.fixture
def server(serve, office):
    return serve(credential=office / "server.pem")


def tls(office, name, trusting=None):
    own = Credential.load(office / "devices" / f"{name}.pem")
    authority = ((trusting or office) / "ca.pem").read_bytes()
    return grpc.ssl_channel_credentials(authority, own.key_pem, own.chain_pem)


def issue(office, name, days):
    authority = Authority(read_key(office / "ca.key"), tuple(read_certificates(office / "ca.pem")))
    key, certificate = authority.issue(name, days)
    parts = [(office / "ca.pem").read_bytes(), certificate.public_bytes(PEM), key_pem(key)]
    (office / "devices" / f"{name}.pem").write_bytes(b"".join(parts).replace(b"\n", b"\r\n"))
    return office / "devices" / f"{name}.pem"


def test_the_commands_from_enrolment_to_a_model(cli, experiment_file, finished_run, tmp_path):
    names = ["ada", "bob", "cyd"]
    cli("enroll", *names, cwd=tmp_path).exits(0)
    for secret in "ca.key", "server.pem", "devices/ada.pem":
        assert is_private(tmp_path / "credentials" / secret)
    options = ["--credential", "credentials/server.pem", "--set", "data.clients=3", "--listen", "127.0.0.1:0"]
    server = cli("server", experiment_file, "-o", "run", *options, cwd=tmp_path)
    address = server.says(r"listening on (\S+) ")[1]
    for name in names:  # the credential's name counts, and not the file's
        data = (tmp_path / "clients" / f"{name}.npz").rename(tmp_path / f"{name}-data.npz")
        cli.client(address, data, "--credential", tmp_path / "credentials" / "devices" / f"{name}.pem")
    server.exits(0)
    assert_same_weights(fedort.Run(tmp_path / "run").weights(), finished_run.weights(), 1e-6)


def test_strangers_are_refused_while_the_round_goes_on(server, office, tmp_path):
    ada = leased(server, "ada", tls=tls(office, "ada"))
    list(enroll(tmp_path / "foreign", ["ada"]))
    issue(office, "old", days=-0.5)
    own = Credential.load(office / "server.pem")
    strangers = {
        "no TLS": None,
        "no certificate": grpc.ssl_channel_credentials(own.authorities_pem),
        "foreign": tls(tmp_path / "foreign", "ada", trusting=office),
        "expired": tls(office, "old"),
        "a server's": grpc.ssl_channel_credentials(own.authorities_pem, own.key_pem, own.chain_pem),
    }
    for kind, credentials in strangers.items():
        assert status_of(Device(server.address, "ada", tls=credentials).describe)[0] == "UNAVAILABLE", kind
    impostor = Device(server.address, "ada", tls=tls(office, "bob"))
    impostor.caller, impostor.lease = ada.caller, ada.lease
    assert status_of(impostor.send, ada.delta(9)) == ("PERMISSION_DENIED", "bob cannot call as ada")
    assert_only_counts(server, ada)


def test_revocation_needs_no_restart_and_a_lost_list_undoes_nothing(server, office, tmp_path):
    bob, old = (
        Device(server.address, "bob", tls=tls(office, "bob")),
        (office / "devices/bob.pem").read_bytes(),
    )
    ada = leased(server, "ada", tls=tls(office, "ada"))
    assert bob.describe()
    list(enroll(office, ["bob"], revoke=["bob"]))
    assert status_of(bob.describe) == ("UNAUTHENTICATED", "the credential of bob has been revoked")
    assert Device(server.address, "bob", tls=tls(office, "bob")).describe()  # the one that replaced it
    (office / "revoked.crl").write_text("damaged")
    (tmp_path / "old.pem").write_bytes(old)
    with pytest.raises(fedort.InputError, match="has been revoked"):
        fedort.Client(server.address, tmp_path / "clients/bob.npz", credential=tmp_path / "old.pem").run()
    assert_only_counts(server, ada)


def test_a_revocation_holds_though_its_list_is_lost_before_any_call(server, office, caplog):
    bob, ada = (Device(server.address, name, tls=tls(office, name)) for name in ("bob", "ada"))
    list(enroll(office, revoke=["bob"]))
    (office / "revoked.crl").unlink()
    assert status_of(bob.describe)[0] == "UNAUTHENTICATED" and ada.describe()
    assert caplog.text.count("revoked.crl: No such file or directory; the earlier revocations stand") == 1


def test_a_revoked_device_s_seat_is_freed_and_its_update_is_not_taken(server, office):
    bob = leased(server, "bob", tls=tls(office, "bob"))
    bob.upload(bob.delta(9))
    list(enroll(office, revoke=["bob"]))
    assert status_of(bob.report, bob.delta(9))[0] == "UNAUTHENTICATED"
    assert_only_counts(server, leased(server, "ada", tls=tls(office, "ada")))


def test_a_credential_that_expires_during_a_connection(server, office):
    issue(office, "brief", days=4 / 86400)
    device = Device(server.address, "brief", tls=tls(office, "brief"))

    def refusal():
        try:
            device.describe()
        except grpc.RpcError as error:
            return error.details()

    assert eventually(refusal, "the expiry") == "the credential of brief has expired"


def test_a_client_says_why_tls_fails(server, serve, office, experiment_file, tmp_path):
    list(enroll(tmp_path / "foreign", ["ada"]))
    port, data = server.address.rpartition(":")[2], tmp_path / "clients/ada.npz"
    experiment = fedort.Experiment.load(experiment_file, {"round.clients": 1})

    def fails(address, credential, message, wait=20):
        with pytest.raises(fedort.InputError, match=message):
            fedort.Client(address, data, credential=credential, wait=wait).run()

    fails(server.address, None, "pass yours with --credential")
    fails(server.address, tmp_path / "foreign/devices/ada.pem", "from this federation")
    fails(server.address, issue(office, "old", days=-0.5), "expired on .* clock says", wait=0)
    fails(server.address, office / "ca.pem", "no private key")
    with fedort.Server(experiment, tmp_path / "plain", listen="127.0.0.1:0") as plain:
        fails(plain.address, office / "devices/ada.pem", "does not use TLS")
    with fedort.Server(
        experiment, tmp_path / "b", listen=f"127.0.0.2:{port}", credential=office / "server.pem"
    ) as other:
        fails(other.address, office / "devices/ada.pem", "fedort enroll --host 127.0.0.2")
    # A device cannot pass for the server, whatever its name.
    with fedort.Server(
        experiment, tmp_path / "c", listen="localhost:0", credential=office / "devices/localhost.pem"
    ) as fake:
        fails(fake.address, office / "devices/ada.pem", "cannot be trusted")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_an_existing_authority_below_a_root(serve, tmp_path):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)

    new = "req -x509 -newkey rsa:2048 -nodes -addext basicConstraints=critical,CA:TRUE"
    openssl(f"{new} -subj /CN=Root -keyout root.key -out root.pem")
    openssl(f"{new} -subj /O=Ward/CN=Issuing -keyout own.key -out own.pem -CA root.pem -CAkey root.key")
    folder, given = tmp_path / "office", {"ca": tmp_path / "own.pem", "ca_key": tmp_path / "own.key"}
    with pytest.raises(fedort.InputError, match="up to the root"):
        list(enroll(folder, ["ada"], **given))
    (tmp_path / "own.pem").write_text(
        (tmp_path / "root.pem").read_text() + (tmp_path / "own.pem").read_text()
    )
    list(enroll(folder, ["ada"], **given))
    assert not (folder / "ca.key").exists()
    server = serve(credential=folder / "server.pem")
    assert fedort.Client(
        server.address, tmp_path / "clients/bob.npz", credential=folder / "devices/ada.pem"
    ).run()
    assert read_checkpoint(server.wait().folder, 1).cohort == ("ada",)


def test_enrolling_again_changes_only_what_is_asked(office):
    before = {path: path.read_bytes() for path in office.rglob("*.pem")}
    assert "enrolled already" in next(enroll(office, ["ada"]))
    list(enroll(office, hosts=["Fed.Example", "[::2]"]))
    assert [path.name for path in before if path.read_bytes() != before[path]] == ["server.pem"]
    names = Credential.load(office / "server.pem").certificate.extensions.get_extension_for_class(
        x509.SubjectAlternativeName
    )
    assert {str(name.value) for name in names.value} == {
        "fed.example",
        "::2",
        "localhost",
        "127.0.0.1",
        "::1",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": ["../ca"]}, "a device's name"),
        ({"devices": ["Ada"]}, "one file on some systems"),
        *[({"devices": ["aux.lab"]}, "Windows cannot have a file named aux.lab.pem")] * (os.name == "nt"),
        ({"hosts": ["example.org:443"]}, "without a port"),
        ({"revoke": ["adda"]}, "did you mean ada"),
    ],
)
def test_bad_requests(office, arguments, message):
    with pytest.raises(fedort.InputError, match=message):
        list(enroll(office, **arguments))
