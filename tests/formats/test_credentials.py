"""Credentials from release 1's `fedort enroll` still admit its devices, and keep a revoked one out."""

import shutil
from pathlib import Path

import pytest

import fedort
from tests.support.commands import PATIENCE

RELEASED = Path(__file__).with_name("1")


@pytest.fixture
def credentials(tmp_path):
    return shutil.copytree(RELEASED / "credentials", tmp_path / "credentials")


def client(server, credential):
    return fedort.Client(server.address, RELEASED / "clients" / "ada.npz", credential=credential, wait=5)


def assert_revoked(server, credential):
    with pytest.raises(fedort.FedortError, match="revoked"):
        client(server, credential).run()


def assert_trains(server, *credentials):
    first, second = (client(server, credential) for credential in credentials)
    with first, second:
        assert server.wait(PATIENCE).metrics[0]["clients"] == 2


def test_enrolled_devices_train_and_the_revoked_one_is_refused(serve, credentials):
    server = serve({"round.clients": 2}, credential=credentials / "server.pem")
    assert_revoked(server, credentials / "handed-out/bob.pem")
    assert_trains(server, credentials / "devices/ada.pem", credentials / "devices/cyd.pem")


def test_today_s_enroll_adds_and_revokes_devices_in_that_folder(serve, credentials, cli, tmp_path):
    cyd = shutil.copy(credentials / "devices/cyd.pem", tmp_path)
    cli("enroll", "dan", "--revoke", "cyd", "-o", credentials).exits(0)
    server = serve({"round.clients": 2}, credential=credentials / "server.pem")
    assert_revoked(server, credentials / "handed-out/bob.pem")
    assert_revoked(server, cyd)
    assert_trains(server, credentials / "devices/ada.pem", credentials / "devices/dan.pem")
