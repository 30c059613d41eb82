"""A real server, and devices that go wrong. That must cost only them."""

import sys
import threading
from contextlib import suppress

import grpc
import numpy as np
import pytest

import fedort
from fedort.server.lease_manager import LeaseManager
from fedort.store.journal import Journal
from fedort.store.run import read_checkpoint
from fedort.strategies.aggregator import Aggregator
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device, assert_only_counts, leased, status_of
from tests.support.federation import assert_same_weights, initial_weights

BAD_UPDATES = {
    "truncated": (lambda d: d.send(d.delta(1)[:-4]), "bytes, not the 332 expected"),
    "absent": (lambda d: d.report(d.delta(1)), "has 0 bytes"),
    "nan": (lambda d: d.send(d.delta(np.nan)), "NaN or infinity"),
    "infinite": (lambda d: d.send(d.delta(np.inf)), "NaN or infinity"),
    "other manifest": (lambda d: d.send(d.delta(1), manifest_sha256="0" * 64), "another manifest"),
    "other digest": (lambda d: d.send(d.delta(1), upload=pb.Blob(digest="0" * 64)), "match its digest"),
    "other vector": (lambda d: d.send(d.delta(1), vectors=["control"]), "not those expected: delta"),
    "no loss": (lambda d: d.send(d.delta(1), scalars={"examples": 1, "seen": 1}), "loss is nan"),
    "huge": (lambda d: d.send(d.delta(-1e20)), "by 1e+20, and server.max_change"),
    "inflated": (
        lambda d: d.send(d.delta(1), scalars={"examples": 1e9, "loss": 1}),
        "server.max_examples is",
    ),
    "no examples": (lambda d: d.send(d.delta(1), scalars={"examples": 0, "seen": 1, "loss": 1}), "is 0"),
}


@pytest.mark.parametrize(("part", "step"), [(Aggregator, "finish"), (Journal, "commit")])
def test_a_server_that_is_stopped_while_it_finishes_a_round_records_it(serve, monkeypatch, part, step):
    begun, stopped, original = threading.Event(), threading.Event(), getattr(part, step)

    def held_up(*arguments):
        begun.set()
        assert stopped.wait(PATIENCE)
        return original(*arguments)

    close = LeaseManager.close
    monkeypatch.setattr(part, step, held_up)
    monkeypatch.setattr(LeaseManager, "close", lambda manager: (close(manager), stopped.set()))
    server = serve({"strategy.name": "median"})  # which reads the updates back from a file
    device = leased(server, "ada")
    assert device.send(device.delta(0.25)) == "" and begun.wait(PATIENCE)
    server.stop()
    assert [line["round"] for line in server.wait(PATIENCE).metrics] == [1]


@pytest.mark.parametrize(("send", "refusal"), BAD_UPDATES.values(), ids=BAD_UPDATES)
def test_a_bad_update_costs_only_its_sender(serve, caplog, send, refusal):
    server = serve({"round.over_select": 2})
    bad, good = leased(server, "bad"), leased(server, "good")
    assert refusal in send(bad)
    assert "client bad was refused" in caplog.text
    bad.leave()
    assert_only_counts(server, good)


def test_callers_that_cannot_be_served_are_told_why(serve):
    server = serve()
    code, details = status_of(Device(server.address, "new", protocol.VERSION + 1).check_in, "digest")
    assert (code, "install the same fedort" in details) == ("FAILED_PRECONDITION", True)
    assert status_of(Device(server.address, "two\nlines").describe)[0] == "INVALID_ARGUMENT"
    assert Device(server.address, "stale").check_in("0" * 64).WhichOneof("answer") == "bundle_changed"
    assert_only_counts(server, leased(server, "good"))


def test_transfers_can_be_resumed_and_repeated(serve, tmp_path):
    server = serve()
    device = leased(server, "patchy")
    weights, delta = device.download(device.lease.weights.digest), device.delta(0.25)
    assert weights == read_checkpoint(tmp_path / "run", 0).weights.tobytes()
    assert device.download(device.lease.weights.digest, offset=100) == weights[100:]
    assert status_of(device.download, "0" * 64)[0] == "NOT_FOUND"

    assert device.check_in().lease == device.lease
    assert [device.upload(delta[:50]), device.upload(b""), device.upload(delta[30:70], 30)] == [50, 50, 70]
    assert status_of(device.upload, delta[80:], 80)[0] == "OUT_OF_RANGE"
    assert status_of(device.upload, delta + b"more")[0] == "OUT_OF_RANGE"
    assert_only_counts(server, device)


def test_a_repeated_report_counts_once(serve):
    server = serve({"round.clients": 2})
    first, second = Device(server.address, "first"), Device(server.address, "second")
    first.check_in()
    second.take_lease()
    first.take_lease()
    assert [first.send(first.delta(1)), first.send(first.delta(1))] == ["", ""]
    assert second.send(second.delta(0), scalars={"examples": 3, "seen": 3, "loss": 0}) == ""
    first.leave()
    second.leave()
    run = server.wait(PATIENCE)
    assert_same_weights(run.weights(), {name: array + 0.25 for name, array in initial_weights().items()})


def test_the_seat_of_a_client_that_leaves_goes_to_another(serve):
    server = serve()
    gone = leased(server, "gone")
    gone.leave()
    assert status_of(gone.send, gone.delta(1))[0] == "NOT_FOUND"
    assert_only_counts(server, leased(server, "good"))


def test_the_seat_of_a_silent_client_goes_to_another(serve, monkeypatch, caplog):
    server = serve()
    silent = leased(server, "silent")
    with monkeypatch.context() as patch, caplog.at_level("INFO", "fedort"):
        patch.setattr("fedort.server.roster.EXPIRY_SECONDS", 0)
        eventually(lambda: "client silent fell silent" in caplog.text, "the client to be dropped")
    assert status_of(silent.send, silent.delta(1))[0] == "NOT_FOUND"
    assert_only_counts(server, leased(server, "good"))


def test_a_client_that_failed_may_restart_and_finish_the_round(serve):
    server = serve({"data.clients": 1})
    broken = leased(server, "only")
    broken.fail()
    broken.leave()
    assert_only_counts(server, leased(server, "only"))


def test_a_restarted_client_takes_its_id_back_without_the_half_upload(serve, monkeypatch):
    server = serve()
    crashed = leased(server, "only")
    crashed.upload(crashed.delta(1)[:100])
    monkeypatch.setattr("fedort.server.roster.TAKEOVER_SECONDS", 0.5)
    restarted = leased(server, "only")
    assert status_of(crashed.report, crashed.delta(1))[0] == "NOT_FOUND"
    assert_only_counts(server, restarted)


def test_on_round_may_stop_the_server(serve):
    server = serve({"rounds": 5}, on_round=lambda _: server.stop())
    device = leased(server, "only")
    device.upload(device.delta(0.25))
    with suppress(grpc.RpcError):  # the server may be gone before its answer is out
        device.report(device.delta(0.25))
    assert server.wait(PATIENCE).kept_rounds == [1]


def test_whatever_on_round_raises_reaches_the_caller(serve):
    server = serve({"rounds": 5}, on_round=lambda _: sys.exit(3))
    device = leased(server, "only")
    device.upload(device.delta(0.25))
    with suppress(grpc.RpcError):
        device.report(device.delta(0.25))
    with pytest.raises(SystemExit, match="3"):
        server.wait(PATIENCE)


def test_a_server_is_started_once_and_before_it_is_waited_for(serve, experiment_file, tmp_path):
    experiment = fedort.Experiment.load(experiment_file, {"round.clients": 1})
    with pytest.raises(fedort.FedortError, match="has not started"):
        fedort.Server(experiment, tmp_path / "run", listen="127.0.0.1:0").wait(1)
    with pytest.raises(fedort.FedortError, match="starts only once"):
        serve().start()
