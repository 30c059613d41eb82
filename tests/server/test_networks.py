"""Real proxies and load balancers, renewed credentials, wrong clocks, and more calls than can be answered."""

import shutil
import socket
import ssl
import subprocess
import time
import urllib.error
from contextlib import ExitStack, suppress

import grpc
import pytest
from cryptography import x509

import fedort
from fedort.enrollment.enroll import enroll
from fedort.server.overload import IdleSelector, Load
from fedort.store.backup import back_up
from fedort.wire.credentials import Credential
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device, assert_only_counts, leased
from tests.support.federation import ENDLESS, assert_same_weights
from tests.support.manual import EXAMPLES
from tests.support.status import get, samples


@pytest.fixture
def office(tmp_path):
    list(enroll(tmp_path / "office", ["ada", "bob", "cyd"]))
    return tmp_path / "office"


def program(name):
    return (
        shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"{name} is not installed")
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def daemon(tmp_path):
    """Starts a program with its configuration file last, and waits for its port."""
    with ExitStack() as stack:

        def start(command, configuration, port):
            (path := tmp_path / f"{port}.conf").write_text(configuration)
            log = stack.enter_context((tmp_path / "daemon.log").open("w"))
            process = stack.enter_context(subprocess.Popen([*command, path], stdout=log, stderr=log))
            stack.callback(process.kill)

            def is_up():
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    return True
                assert process.poll() is None, (tmp_path / "daemon.log").read_text()
                return False

            eventually(is_up, command[0])

        yield start


def test_a_device_behind_an_http_proxy(serve, office, daemon, finished_run, tmp_path, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    server, port = serve({"rounds": 3, "round.clients": 3}, credential=office / "server.pem"), free_port()
    allowed = server.address.rpartition(":")[2]
    settings = (
        f"Port {port}\nListen 127.0.0.1\nBasicAuth site secret\nConnectPort {allowed}\nLogLevel Connect\n"
    )
    daemon([program("tinyproxy"), "-d", "-c"], settings, port)

    def client(name, login="site:secret"):
        own = {"credential": office / f"devices/{name}.pem", "proxy": f"http://{login}@127.0.0.1:{port}"}
        return fedort.Client(server.address, tmp_path / f"clients/{name}.npz", **own)

    with pytest.raises(fedort.InputError, match=f"the proxy at 127.0.0.1:{port} refuses .*: 40") as refusal:
        client("ada", "site:guess").run()
    assert "guess" not in str(refusal.value)
    with client("ada"), client("bob"), client("cyd"):
        assert_same_weights(server.wait(PATIENCE).weights(), finished_run.weights(), 1e-6)


def test_a_standby_takes_over_behind_the_manual_s_load_balancer(
    experiment_file, office, daemon, simulate, tmp_path
):
    keys, port, ports = (
        {"data.clients": 3, "strategy.personal": "b2"},
        free_port(),
        [free_port(), free_port()],
    )
    settings = next(example.text for example in EXAMPLES if example.language == "haproxy")
    for shown, own in zip((":8443", "10.0.0.1:8443", "10.0.0.2:8443"), (port, *ports), strict=True):
        settings = settings.replace(f" {shown}", f" 127.0.0.1:{own}")

    def server(folder, port, rounds, **options):
        experiment = fedort.Experiment.load(experiment_file, keys | {"rounds": rounds})
        own = {"listen": f"127.0.0.1:{port}", "credential": office / "server.pem"}
        return fedort.Server(experiment, tmp_path / folder, **own, **options)

    def at_round(metrics):
        if metrics["round"] == 3:
            back_up(tmp_path / "first", tmp_path / "standby")
        if metrics["round"] == 9:
            first.stop()

    with ExitStack() as stack:
        first = stack.enter_context(server("first", ports[0], ENDLESS, on_round=at_round))
        daemon([program("haproxy"), "-db", "-f"], settings, port)
        for name in "ada", "bob", "cyd":
            own = {"credential": office / f"devices/{name}.pem", "state_dir": tmp_path / name}
            stack.enter_context(fedort.Client(f"127.0.0.1:{port}", tmp_path / f"clients/{name}.npz", **own))
        first.wait(PATIENCE)
        run = stack.enter_context(server("standby", ports[1], 12)).wait(PATIENCE)
    assert_same_weights(run.weights(), simulate(keys | {"rounds": 12}).weights(), 1e-6)


def served_certificate(server, credential):
    context = ssl.create_default_context(cadata=Credential.load(credential).authorities_pem.decode())
    context.set_alpn_protocols(["h2"])
    host, _, port = server.address.rpartition(":")
    with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as link:
        return x509.load_der_x509_certificate(link.getpeercert(binary_form=True))


def test_both_sides_warn_of_an_expiry_and_take_a_renewal_as_they_run(serve, tmp_path, caplog):
    list(enroll(office := tmp_path / "office", ["ada"], days=9))
    own, device = office / "server.pem", office / "devices/ada.pem"
    server = serve({"rounds": ENDLESS, "keep_rounds": 1}, credential=own, status=0)

    def days_left():
        found = samples(server)
        keys = [
            ("fedort_credential_expiry_timestamp_seconds", *who)
            for who in [("server", ""), ("device", "ada")]
        ]
        return [round((found.get(key, 0) - time.time()) / 86_400) for key in keys]

    with fedort.Client(server.address, tmp_path / "clients/ada.npz", credential=device):
        eventually(lambda: days_left() == [9, 9], "the expiries")
        for words in f"{own} expires on", f"{device} expires on", "credentials expire soon: ada on":
            assert caplog.text.count(words) == 1
        own.write_text("half a file")
        eventually(lambda: "the earlier credential stays in use" in caplog.text, "the warning")
        own.unlink()
        list(enroll(office, ["ada"], renew=True, days=99))
        eventually(lambda: days_left() == [99, 99], "the renewals")
        assert served_certificate(server, device) == Credential.load(own).certificate


@pytest.mark.parametrize("offset", ["-3y", "+3y"])
def test_a_device_whose_clock_is_wrong_says_so_and_joins_once_it_is_right(
    serve, office, cli, tmp_path, offset
):
    library = subprocess.check_output(
        [program("faketime"), "now", "printenv", "LD_PRELOAD"], text=True
    ).strip()
    (clock := tmp_path / "clock").write_text(offset)
    faked = {"LD_PRELOAD": library, "FAKETIME_TIMESTAMP_FILE": str(clock), "FAKETIME_CACHE_DURATION": "1"}
    server = serve(credential=office / "server.pem")
    options = "--credential", office / "devices/ada.pem"
    client = cli.client(
        server.address,
        tmp_path / "clients/ada.npz",
        *options,
        environment=faked | {"FAKETIME_DONT_FAKE_MONOTONIC": "1"},
    )
    client.says(r"warning: .*this machine's clock says \d{4}.*keeps trying")
    clock.write_text("+0")
    assert client.exits(0).stderr.count("keeps trying") == 1


def test_under_overload_only_newcomers_that_no_round_needs_are_sent_away(serve, monkeypatch):
    server = serve(status=0)
    monkeypatch.setattr(Load, "is_overloaded", True)
    working, spare = leased(server, "working"), Device(server.address, "spare")
    assert spare.check_in().HasField("wait")
    with pytest.raises(grpc.RpcError, match="overloaded") as refusal:
        Device(server.address, "newcomer").describe()
    assert int(dict(refusal.value.trailing_metadata())["retry-after-ms"]) >= 1000
    with pytest.raises(urllib.error.HTTPError, match="503"):
        get(server, "healthz")
    assert (get(server, "livez"), samples(server)["fedort_overloaded",]) == ("ok\n", 1)
    spare.leave()
    assert_only_counts(server, working)


@pytest.mark.parametrize(
    ("calls", "rest", "expected"), [(2000, 0.05, True), (2000, 0.5, False), (50, 0, False)]
)
def test_an_overload_is_many_calls_with_no_rest(calls, rest, expected):
    with IdleSelector() as selector:
        load, start = Load(selector), time.monotonic()
        selector.rested += rest
        for at in range(calls + 1):
            load.note_call(start + at / calls)
        assert load.is_overloaded == expected
        turns = [load.next_turn(1) for _ in range(2500)]
        assert turns[0] == 1 and 1 < turns[-1] <= 10.001
