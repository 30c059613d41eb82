import re
import threading
import urllib.error
import urllib.request

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fedort
from fedort.server.curves import Curves
from fedort.store.operations import read_operations
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device, leased
from tests.support.status import facts, get, samples


def test_health_and_metrics_answer_while_a_round_is_evaluated(serve):
    reached, release = threading.Event(), threading.Event()

    def hold(round):
        if round.number == 2:
            reached.set()
            assert release.wait(PATIENCE)

    server = serve({"rounds": 3}, status=0, callbacks=[hold])
    device = Device(server.address, "only")
    for _ in range(2):
        device.take_lease()
        assert device.send(device.delta(0.25)) == ""
    assert reached.wait(PATIENCE)
    try:
        assert Device(server.address, "newcomer").check_in().HasField("wait")
        request = health_pb2.HealthCheckRequest(service="fedort.v1.Federation")
        assert (
            health_pb2_grpc.HealthStub(device.channel).Check(request).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        assert get(server, "healthz") == "ok\n"
        found = samples(server)
    finally:
        release.set()
    assert (found["fedort_rounds_completed",], found["fedort_clients_connected",]) == (1, 2)
    assert found["fedort_transferred_bytes_total", "up"] == 2 * 332
    assert found["fedort_round_metric", "test_loss"] == facts(server)["curve"][0]["test_loss"]


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("../run.json", {}, 404),
        ("", {"method": "POST"}, 501),
        ("", {"headers": {"Host": "elsewhere.example"}}, 421),
    ],
)
def test_the_page_gives_nothing_else(serve, path, options, status):
    with pytest.raises(urllib.error.HTTPError, match=str(status)):
        get(serve(status=0), path, **options)


def test_the_page_stays_on_loopback_unless_told(serve):
    with pytest.raises(fedort.InputError, match="needs --insecure"):
        serve(status="0.0.0.0:0")


def test_a_long_curve_is_thinned_evenly():
    lines = [{"round": n, "train_loss": 1.0} | ({} if n % 10 else {"test_loss": 2.0}) for n in range(1, 2601)]
    rows = Curves(lines).rows()
    rounds = [row["round"] for row in rows if "train_loss" in row]
    assert 250 <= len(rounds) <= 500 and rounds[-1] == 2600 and max(map(int.__sub__, rounds[1:], rounds)) <= 8
    assert [row["round"] for row in rows if "test_loss" in row] == list(range(10, 2601, 10))


def test_a_site_that_beats_and_makes_no_progress_is_named_and_then_given_up(
    serve, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("fedort.server.lateness.STALLED_SECONDS", 0.3)
    server, release = serve({"round.clients": 2, "server.max_stall": 3}, status=0), threading.Event()

    def stuck():
        assert release.wait(PATIENCE)
        return tmp_path / "clients/bob.npz"

    with (
        fedort.Client(server.address, tmp_path / "clients/ada.npz"),
        fedort.Client(server.address, stuck, id="bob"),
    ):
        try:
            key = "fedort_awaited_seconds", "bob", "reading its data", "stalled"
            eventually(
                lambda: key in samples(server) and facts(server)["state"] == "waiting for bob", "the state"
            )
            eventually(lambda: "bob (reading its data, with no progress for" in caplog.text, "the log")
            eventually(lambda: "client bob made no progress for 3 s" in caplog.text, "the limit")
        finally:
            release.set()
        assert server.wait(PATIENCE).metrics[0]["clients"] == 2
    bob = read_operations(tmp_path / "run").sites["bob"]
    assert (bob.invited, bob.counted, bob.failed) == (2, 1, 1) and "no progress" in bob.last_failure


def test_a_stalled_round_s_log_names_who_is_missing(serve, monkeypatch, caplog):
    monkeypatch.setattr("fedort.server.lateness._COMPLAINT_SECONDS", 0.1)
    server = serve({"round.clients": 2})
    (here := Device(server.address, "here")).check_in()
    leased(server, "gone").leave()
    pattern = r"round 1 needs 1 more of its clients: gone \(left, last heard \d{4}-.*fedort steer"
    eventually(lambda: here.check_in() and re.search(pattern, caplog.text), "the complaint")


def test_each_site_s_history_outlasts_a_restart_and_inspect_shows_it(serve, tmp_path, cli):
    server = serve(overrides := {"round.clients": 2, "round.over_select": 2, "rounds": 2}, status=0)
    devices = [Device(server.address, name) for name in ("one", "two", "bad", "slow")]
    for device in devices:
        device.take_lease() if device is not devices[0] else device.check_in()
    devices[0].take_lease()
    devices[2].report(b"")
    for device in devices[:2]:
        assert device.send(device.delta(0.25)) == ""
    eventually(lambda: facts(server)["round"] == 1, "the round")
    server.stop()

    after = facts(serve(overrides, status=0))
    assert (after["restarts"], after["traffic"]["up"], after["connected"]) == (1, 2 * 332, 0)
    assert [(f["client"], f["reason"]) for f in after["failures"]] == [("", "start"), ("bad", "update")]
    history = {d["id"]: (d["counted"], d["late"], d["failed"]) for d in after["devices"]}
    assert history == {"one": (1, 0, 0), "two": (1, 0, 0), "bad": (0, 0, 1), "slow": (0, 1, 0)}
    shown = cli("inspect", tmp_path / "run").exits(0).stdout
    assert re.search(r"bad +\d +0 +0 +1 +\d{4}-\S+ +round 1: was refused: the update has 0 bytes", shown)


def test_a_history_that_was_not_saved_is_counted_from_the_checkpoints(serve, tmp_path):
    server = serve({"rounds": 2})
    fedort.Client(server.address, tmp_path / "clients/ada.npz").run()
    server.wait(PATIENCE)
    (tmp_path / "run/operations.json").write_text("{")
    assert [(d["id"], d["counted"]) for d in facts(serve({"rounds": 3}, status=0))["devices"]] == [("ada", 2)]
