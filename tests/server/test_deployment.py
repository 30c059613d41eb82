"""`fedort server` and `fedort client`, as an operator meets them."""

import signal
import socket

import pytest

import fedort
from fedort.store.bundle import INDEX
from fedort.wire import federation_pb2 as pb
from tests.support.commands import KILLED
from tests.support.devices import Device
from tests.support.federation import ENDLESS, assert_same_weights

THREE = ["--set", "data.clients=3"]


@pytest.mark.parametrize(
    "is_killed",
    [True, pytest.param(False, marks=pytest.mark.posix("sending SIGINT"))],
    ids=["killed", "Ctrl-C"],
)
def test_clients_carry_on_when_the_server_restarts(cli, experiment_file, simulate, tmp_path, is_killed):
    overrides = {"data.clients": 3, "data.holdout": 0.2, "rounds": ENDLESS}
    server, address = cli.server(experiment_file, tmp_path / "served", overrides)
    clients = cli.clients(address, tmp_path / "clients")
    server.says("round 2/")
    if is_killed:
        server.kill()
    else:
        server.process.send_signal(signal.SIGINT)
    server.exits(KILLED if is_killed else 130)

    overrides["rounds"] = len(fedort.Run(tmp_path / "served").metrics) + 3
    server, _ = cli.server(experiment_file, tmp_path / "served", overrides, listen=address)
    for command in [*clients, server]:
        command.exits(0)
    served, simulated = fedort.Run(tmp_path / "served"), simulate(overrides)
    assert_same_weights(served.weights(), simulated.weights(), 1e-6)
    assert {line["holdout_examples"] for line in served.metrics} == {7 + 2 + 12}


def test_an_id_is_refused_to_a_twin_and_given_back_after_a_crash(
    cli, experiment_file, finished_run, tmp_path
):
    server, address = cli.server(experiment_file, tmp_path / "served", {"data.clients": 3})
    first = cli.client(address, tmp_path / "clients/ada.npz")
    server.says("client ada joined")
    cli.client(address, tmp_path / "clients/bob.npz", "--id", "ada").fails("has the id ada", "--id")
    first.kill()
    for command in [*cli.clients(address, tmp_path / "clients"), server]:
        command.exits(0)
    assert_same_weights(fedort.Run(tmp_path / "served").weights(), finished_run.weights(), 1e-6)
    assert "round 3" in server.stdout


def test_a_port_in_use_is_refused(cli, experiment_file, tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=hasattr(socket, "SO_REUSEPORT")) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = cli("server", experiment_file, "-o", tmp_path / "run", "--listen", address, *THREE)
        assert command.fails(address, "in use").stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_only_loopback_is_served_without_insecure(cli, experiment_file, tmp_path):
    command = cli("server", experiment_file, "-o", tmp_path / "run", "--listen", "0.0.0.0:0", *THREE)
    command.fails("not a loopback address", "--insecure")
    assert not (tmp_path / "run").exists()


def test_a_server_must_know_how_many_to_wait_for(experiment_file, tmp_path):
    with pytest.raises(fedort.InputError, match=r"needs round\.clients or data\.clients"):
        fedort.Server(experiment_file, tmp_path / "run", listen="127.0.0.1:0")


@pytest.mark.posix("sending SIGINT")
def test_ctrl_c_is_quiet_while_calls_are_open(cli, experiment_file, tmp_path):
    server, address = cli.server(experiment_file, tmp_path / "run", {"data.clients": 99})
    devices = [Device(address, f"device-{number}") for number in range(20)]
    digest = devices[0].describe()[INDEX].digest
    calls = [d.stub.CheckIn.future(pb.CheckInRequest(caller=d.caller, bundle_sha256=digest)) for d in devices]
    server.says("20 connected")
    server.process.send_signal(signal.SIGINT)
    server.fails("stopped", status=130)
    assert {call.code().name for call in calls} <= {"OK", "UNAVAILABLE", "CANCELLED"}  # clients try again
