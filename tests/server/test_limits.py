"""Callers past a limit, or talking nonsense, are refused while the round goes on."""

import logging
import queue
import subprocess

import grpc
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedort
from fedort.codecs.packing import Packing
from fedort.config.settings import UNCOMPRESSED
from fedort.server.transfers import Spool, Upload
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from tests.support.commands import PATIENCE, as_options, eventually
from tests.support.devices import (
    Device,
    assert_only_counts,
    counts_at_the_end,
    counts_so_far,
    leased,
    status_of,
)
from tests.support.federation import ENDLESS, assert_same_weights


def pause_asked_for(call):
    try:
        call()
    except grpc.RpcError as error:
        assert error.code().name == "RESOURCE_EXHAUSTED"
        return int(dict(error.trailing_metadata())[protocol.RETRY_AFTER])
    return None


def test_a_flood_of_calls_is_paced_and_costs_nobody_else(serve):
    server = serve({"server.max_calls": 5})
    flood = Device(server.address, "flood")
    assert 0 < eventually(lambda: pause_asked_for(flood.describe), "a refusal") <= 200
    assert_only_counts(server, leased(server, "good"))


def test_a_client_obeys_the_pacing(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("fedort.server.service.HEARTBEAT_SECONDS", 10)
    server = serve({"server.max_calls": 2})
    assert fedort.Client(server.address, tmp_path / "clients/ada.npz", wait=0).run()
    counts = counts_at_the_end(server)
    assert 0 < counts.refusals["rate"] <= sum(counts.calls.values()) / 2


def test_a_full_server_turns_newcomers_away(serve):
    server = serve({"server.max_clients": 1})
    first = leased(server, "first")
    assert pause_asked_for(Device(server.address, "second").check_in)
    assert_only_counts(server, first)


def test_open_uploads_are_limited_and_a_client_s_new_one_ends_its_last(serve):
    server = serve({"server.max_uploads": 1, "round.clients": 2})
    first, second, chunks = Device(server.address, "first"), Device(server.address, "second"), queue.Queue()
    first.check_in()
    second.take_lease()
    first.take_lease()
    chunks.put(pb.UploadChunk(caller=first.caller, lease_id=first.lease.id, data=first.delta(1)[:8]))
    hanging = first.stub.Upload.future(iter(chunks.get, None))
    eventually(lambda: counts_so_far(server).traffic["up"], "the first chunk")
    assert pause_asked_for(lambda: second.upload(b""))
    assert [first.send(first.delta(1)), second.send(second.delta(1))] == ["", ""]
    chunks.put(None)
    hanging.cancel()


def test_an_oversized_message(serve):
    server = serve()
    device = leased(server, "only")
    assert status_of(device.upload, bytes(protocol.MAX_MESSAGE_BYTES))[0] in (
        "RESOURCE_EXHAUSTED",
        "CANCELLED",
    )
    assert_only_counts(server, device)


def test_a_replayed_lease_and_someone_else_s(serve):
    server = serve({"rounds": 2})
    device, thief = leased(server, "only"), Device(server.address, "thief")
    thief.lease = first = device.lease
    assert status_of(thief.send, thief.delta(9))[0] == "NOT_FOUND"
    assert device.send(device.delta(1)) == ""
    assert device.take_lease().round == 2
    device.lease, second = first, device.lease
    assert status_of(device.send, device.delta(9))[0] == "NOT_FOUND"
    device.lease = second
    device.send(device.delta(1))
    device.leave()
    run = server.wait(PATIENCE)
    assert_same_weights(run.weights(), {name: array + 1 + 1 for name, array in run.weights(0).items()})


def test_generated_messages(serve, caplog):
    server = serve({"server.max_calls": 10**6})
    good, wild = leased(server, "good"), Device(server.address, "wild")
    caller, blob = wild.caller, good.lease.weights
    sound = {
        "Describe": caller,
        "Leave": caller,
        "Heartbeat": pb.HeartbeatRequest(caller=caller, weights_round=3),
        "CheckIn": pb.CheckInRequest(caller=caller, earlier_instances=["x"], wants_model=True),
        "Download": pb.DownloadRequest(caller=caller, digest=blob.digest, offset=2**63, chunk_bytes=1),
        "Upload": pb.UploadChunk(caller=caller, lease_id=good.lease.id, offset=2**63, data=b"1234"),
        "Report": pb.ReportRequest(caller=caller, lease_id=good.lease.id, result=pb.Result(upload=blob)),
    }

    @settings(max_examples=300)
    @given(st.sampled_from(sorted(sound)), st.integers(0, 150), st.integers(0, 150), st.binary(max_size=12))
    def call(method, start, length, splice):
        content = sound[method].SerializeToString()
        stream = wild.channel.stream_stream(f"/fedort.v1.Federation/{method}")
        replies = stream(iter([content[:start] + splice + content[start + length :]]), PATIENCE)
        try:
            list(replies)
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND")

    call()
    assert counts_so_far(server).refusals["malformed"] > 50
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert_only_counts(server, good)


@given(st.integers(0, 19), st.lists(st.integers(0, 80), max_size=6))
def test_a_nan_is_seen_wherever_it_is_and_wherever_the_chunks_end(tmp_path_factory, place, cuts):
    packing = Packing(UNCOMPRESSED, {"delta": 20}, changes=10)
    for value in 1e38, np.nan:
        vector, upload = np.full(20, -1e-40, "<f4"), Upload(80, Spool(tmp_path_factory.getbasetemp()))
        vector[place] = value
        for end in [*sorted(cuts), 80]:
            upload.write(start := max(0, upload.received - 3), vector.tobytes()[start:end])
        largest = packing.largest_change(upload.content())
        assert np.isnan(largest) if np.isnan(value) else (largest > 1) == (place < 10)
        np.testing.assert_array_equal(packing.unpack(upload.content())["delta"], vector)


def test_a_deadline_moves_on_without_a_straggler_and_a_round_below_quorum_is_repeated(serve, caplog):
    server = serve({"round.clients": 2, "round.min_clients": 1, "round.deadline": 1})
    prompt, straggler = leased(server, "prompt"), leased(server, "straggler")
    eventually(lambda: straggler.check_in().lease.id != straggler.lease.id, "another attempt")
    assert "trying again" in caplog.text
    assert status_of(straggler.send, straggler.delta(9))[0] == "NOT_FOUND"

    def reported():
        prompt.take_lease()
        try:
            return prompt.send(prompt.delta(0.25)) == ""
        except grpc.RpcError:  # that attempt ran out, too
            return False

    eventually(reported, "a report in time")
    eventually(lambda: straggler.check_in().HasField("end"), "the end")
    prompt.leave()
    straggler.leave()
    (line,) = server.wait(PATIENCE).metrics
    assert line["clients"] == 1 and line["attempts"] > 1


@pytest.mark.parametrize(
    "features", [6, pytest.param(600, marks=pytest.mark.training)], ids=["in a commit", "in an upload"]
)
@pytest.mark.linux("limiting the size of another process's files")
def test_a_full_disk_stops_the_server_and_loses_nothing(cli, experiment_file, simulate, tmp_path, features):
    overrides = {"data.clients": 1, "rounds": ENDLESS, "data.train": "one", "data.test": "", "keep_rounds": 1}
    overrides |= {"model.name": "mlp", "model.input_shape": [features]} if features > 6 else {}
    (tmp_path / "one").mkdir()
    np.savez(tmp_path / "one/ada.npz", x=np.eye(3, features), y=[0, 1, 2])
    arguments = ["server", experiment_file, "-o", tmp_path / "served", *as_options(overrides)]
    arguments += ["--log-format", "plain"]
    server = cli(*arguments, "--listen", "127.0.0.1:0", stderr=subprocess.PIPE).process  # a pipe has no size
    address = next(line.split()[2] for line in server.stderr if line.startswith(b"listening")).decode()
    client = cli.client(address, tmp_path / "one/ada.npz")
    next(line for line in server.stderr if line.startswith(b"round 2/"))
    psutil.Process(server.pid).rlimit(psutil.RLIMIT_FSIZE, (300, 300))
    last_words = server.stderr.read().decode()
    assert server.wait(PATIENCE) == 1 and "Traceback" not in last_words
    assert "Completed rounds are intact" in last_words.splitlines()[-1]

    overrides["rounds"] = len(fedort.Run(tmp_path / "served").metrics) + 2
    cli.server(experiment_file, tmp_path / "served", overrides, listen=address)[0].exits(0)
    client.exits(0)
    assert_same_weights(fedort.Run(tmp_path / "served").weights(), simulate(overrides).weights())


def test_held_out_scores_are_bounded_and_nobody_waits_for_one_who_has_left(serve, caplog):
    caplog.set_level("INFO", "fedort")
    server = serve({"round.clients": 2, "data.holdout": 0.5})
    gone, boastful = Device(server.address, "gone"), Device(server.address, "boastful")
    gone.check_in()
    boastful.take_lease()
    gone.take_lease()
    gone.send(gone.delta(0))
    gone.leave()
    boastful.send(boastful.delta(0))
    assert boastful.take_lease().kind == "evaluate"
    scalars = {"examples": 1, "loss": 0, "labels": 1e9, "correct": 1e9}
    assert "labels is 1e+09" in boastful.report(b"", vectors=[], scalars=scalars)
    boastful.leave()
    assert "holdout_accuracy" not in server.wait(PATIENCE).metrics[0]
    assert "fell silent" not in caplog.text


def test_a_spool_file_is_used_again_and_closed_once_it_is_not_needed(tmp_path):
    spool, files = Spool(tmp_path), []
    for byte in b"ab":
        upload = Upload(2**15, spool)
        upload.write(0, content := bytes([byte]) * 2**15)
        assert upload.content()[:] == content
        files.append(upload._file)
        upload.close()
        upload.close()
        spool.trim()
    assert files[0] is files[1] and not files[0].closed
    spool.trim()
    assert files[0].closed
