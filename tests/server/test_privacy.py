"""Privacy and compression over gRPC."""

import dataclasses
import shutil
import threading
from contextlib import ExitStack, suppress
from functools import partial

import grpc
import numpy as np
import pytest

import fedort
from fedort.client.state import StateFolder
from fedort.codecs.packing import Packing
from fedort.rounds.messages import Update
from fedort.secure_aggregation.fixed_point import FixedPoint
from fedort.secure_aggregation.masker import Masker
from fedort.secure_aggregation.phases import Prompt
from fedort.server.secure import SecureCollector
from fedort.server.steering import make_request, send_request
from fedort.store.backup import back_up
from fedort.store.run import read_checkpoint, read_header
from fedort.wire import federation_pb2 as pb
from tests.support import federation
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device, leased, status_of
from tests.support.federation import assert_same_weights, initial_weights, untimed
from tests.support.status import facts

PRIVATE = {"privacy.clip": 0.1, "privacy.noise_multiplier": 1.5}
SECURE = {"privacy.secure_aggregation": True}
SIZE = 83
PHASES = ["keys", "shares", "vector", "unmasking"]


class Masked(Device):
    """Client n has n + 1 examples, and a change of its own."""

    def __init__(self, server, number):
        super().__init__(server.address, f"c{number}")
        self.examples = number + 1
        self.change = np.random.default_rng(number).normal(0, 0.1, SIZE).astype(np.float32)
        self.check_in()

    def exchange(self, **request):
        return self.stub.Exchange(
            pb.ExchangeRequest(caller=self.caller, lease_id=self.lease.id, **request), PATIENCE
        )

    def prompt(self, **request):
        reply = eventually(
            lambda: (r := self.exchange(**request)).HasField("prompt") and r, "a prompt"
        ).prompt
        self.total_weight = reply.total_weight
        return Prompt(reply.phase, reply.seat, reply.clients, dict(reply.items))

    def keys(self, **more):
        self.task = self.take_lease()
        self.masker = Masker(self.task.masking, 2)
        assert self.exchange(keys=self.masker.keys, examples=self.examples, **more).refusal == ""

    def shares(self):
        self.opening = self.prompt(keys=self.masker.keys, examples=self.examples)
        self.exchange(phase=pb.PHASE_SHARES, items=self.masker.share(self.opening))

    def vector(self):
        prompt = self.prompt(phase=pb.PHASE_SHARES)
        fixed = FixedPoint(self.task, Packing(self.task.compression, {"delta": SIZE}, SIZE))
        update = Update(("c",), {"loss": 2.0 * self.examples}, {"delta": self.change}, self.examples)
        content = fixed.encode(update, fixed.step(self.opening.clients, self.total_weight))
        self.masker.mask(prompt, content, fixed.narrow)
        assert self.send(content.tobytes(), scalars={}) == ""

    def unmasking(self):
        self.exchange(phase=pb.PHASE_UNMASKING, items=self.masker.reveal(self.prompt(phase=pb.PHASE_VECTOR)))


def play(devices, phases=PHASES):
    for phase in phases:
        for device in devices[: len(devices) - len(devices) // 3] if phase == "enough" else devices:
            getattr(device, "unmasking" if phase == "enough" else phase)()


WHOLE = [*PHASES[:3], "enough"]  # the server does not wait for more shares than it needs


def leave(devices):
    for device in devices:
        with suppress(grpc.RpcError):  # the server ends when the last has left, and some may have already
            device.leave()


def assert_is_the_mean(run, survivors, cohort, number=1):
    """Within the manual's bound on the rounding, and float32's own."""
    mean = np.average([d.change for d in survivors], 0, [d.examples for d in survivors])
    inflation = sum(d.examples for d in cohort) / sum(d.examples for d in survivors)
    before, after = (read_checkpoint(run.folder, n) for n in (number - 1, number))
    np.testing.assert_allclose(
        after.weights, before.weights + mean, 2**-24, len(cohort) * 16 / 2**32 * inflation
    )
    assert after.cohort == tuple(sorted(device.caller.client_id for device in survivors))
    assert after.metrics["train_loss"] == pytest.approx(1, abs=1e-6)  # two epochs


def federate(server, tmp_path, **options):
    with ExitStack() as stack:
        clients = [
            fedort.Client(server.address, path, **options) for path in (tmp_path / "clients").iterdir()
        ]
        assert all(client.wait(PATIENCE) for client in [stack.enter_context(client) for client in clients])
    return server.wait(PATIENCE)


@pytest.mark.parametrize("phase", range(4), ids=PHASES)
def test_the_secure_sum_is_the_plain_one_when_three_in_ten_drop_out(serve, phase):
    server = serve(SECURE | {"round.clients": 10} | ({} if phase else {"round.min_clients": 7}))
    devices = [Masked(server, number) for number in range(10)]
    devices[0].take_lease()
    play(devices, PHASES[:phase])
    leave(devices[7:])
    play(devices[:7], PHASES[phase:3])
    play(devices[:7], ["unmasking" if phase else "enough"])
    leave(devices)
    assert_is_the_mean(server.wait(PATIENCE), devices if phase == 3 else devices[:7], devices)


def test_a_silent_client_is_left_behind_at_the_deadline(serve):
    server = serve(SECURE | {"round.clients": 3, "round.deadline": 4})
    devices = [Masked(server, number) for number in range(3)]
    play(devices, PHASES[:2])
    play(devices[:2], PHASES[2:])
    assert status_of(devices[2].vector)[0] == "NOT_FOUND"
    leave(devices)
    assert_is_the_mean(server.wait(PATIENCE), devices[:2], devices)


@pytest.mark.parametrize(("min_cohort", "staying"), [(2, 1), (3, 2)])
def test_below_the_threshold_no_share_is_asked_for_and_the_round_starts_again(
    serve, tmp_path, min_cohort, staying
):
    server = serve(SECURE | {"round.clients": 3})
    devices = [Masked(server, number) for number in range(3)]
    devices[0].keys(min_cohort=min_cohort)
    play(devices[1:], ["keys"])
    play(devices, ["shares"])
    play(devices[:staying], ["vector"])
    leave(devices[staying:])
    assert status_of(devices[0].unmasking)[0] == "NOT_FOUND"
    assert read_header(tmp_path / "run").fixed_cohort is None

    devices[staying:] = [Masked(server, 3 + number) for number in range(staying, 3)]
    play(devices, WHOLE)
    leave(devices)
    assert_is_the_mean(run := server.wait(PATIENCE), devices, devices)
    assert run.metrics[0]["attempts"] == 2


def interrupted_unmasking(serve, overrides, restart):
    """c0 to c2 survive, of four, and one share of each secret is in. Returns the server that goes on."""
    server = serve(overrides)
    devices = [Masked(server, number) for number in range(4)]
    play(devices, PHASES[:2])
    devices[3].leave()
    play(devices[:3], ["vector"])
    devices[0].unmasking()
    if restart:
        server.stop()
        return serve(overrides)
    leave(devices)
    return server


@pytest.mark.parametrize("restart", [True, False], ids=["restart", "drop-outs"])
def test_a_round_is_unmasked_again_only_with_the_same_survivors(serve, restart):
    server = interrupted_unmasking(serve, SECURE | {"round.clients": 4}, restart)
    first, second, *others = (Masked(server, number) for number in (0, 1, 3, 4))
    assert not any(device.check_in().HasField("lease") for device in (first, second, *others))

    survivors = [first, second, Masked(server, 2)]
    play(survivors, PHASES[:2])
    play(survivors[:2], ["vector"])
    survivors[2].leave()  # two of three would be enough, in any other round
    assert status_of(first.unmasking)[0] == "NOT_FOUND"

    survivors[2] = Masked(server, 2)
    play(survivors, WHOLE)
    leave(survivors + others)
    assert_is_the_mean(server.wait(PATIENCE), survivors, survivors)


def test_if_the_survivors_are_gone_the_round_is_given_up_and_they_sit_out_the_next(
    serve, monkeypatch, caplog
):
    overrides = SECURE | {"round.clients": 4, "rounds": 2, "stopping.metric": "train_loss"}
    server = interrupted_unmasking(serve, overrides, restart=True)
    monkeypatch.setattr("fedort.server.dispatcher._GATHERING_SECONDS", 0.5)
    back, *others = (Masked(server, number) for number in (0, 3, 4, 5, 6))
    play(others, WHOLE)
    assert others[0].task.round == 2 and not back.check_in().HasField("lease")
    leave([back, *others])

    run = server.wait(PATIENCE)
    assert run.metrics[0]["clients"] == 0 and "round 1 is given up" in caplog.text
    assert_same_weights(run.weights(1), initial_weights())
    assert_is_the_mean(run, others, others, number=2)
    assert [read_checkpoint(run.folder, number).excluded for number in (1, 2)] == [("c0", "c1", "c2"), ()]


@pytest.mark.parametrize("why", ["barred", "repeats"])
def test_survivors_that_are_here_and_keep_failing_do_not_hold_up_the_others(serve, monkeypatch, why):
    server = interrupted_unmasking(serve, SECURE | {"round.clients": 4, "rounds": 2}, restart=True)
    survivors = [Masked(server, number) for number in range(3)]
    play(survivors, PHASES[:2])
    others = [Masked(server, number) for number in range(3, 7)]
    if why == "barred":
        survivors[2].fail()
    else:
        monkeypatch.setattr("fedort.server.secure._MOST_REPEATS", 1)
        survivors[2].check_in()  # which abandons its keys, and is no failure
    play(survivors[:2], ["vector"])
    play(others, WHOLE)
    leave(survivors + others)
    assert_is_the_mean(run := server.wait(PATIENCE), others, others, number=2)
    assert (run.metrics[0]["clients"], run.metrics[0]["attempts"]) == (0, 2)


def test_a_survivor_that_returns_while_another_is_barred_is_asked_for_no_share(serve):
    server = interrupted_unmasking(serve, SECURE | {"round.clients": 4, "rounds": 2}, restart=True)
    staying, returning, barred = survivors = [Masked(server, number) for number in range(3)]
    for device in survivors:
        device.take_lease()
    barred.fail()
    returning.leave()
    returning = Masked(server, 1)
    play([staying, returning], ["keys"])  # enough for a sum in any other round
    assert not returning.exchange(keys=returning.masker.keys, examples=2).HasField("prompt")

    play(others := [Masked(server, number) for number in range(3, 7)], WHOLE)
    assert status_of(returning.exchange)[0] == "NOT_FOUND"
    leave([staying, returning, barred, *others])
    assert_is_the_mean(run := server.wait(PATIENCE), others, others, number=2)
    assert_same_weights(run.weights(1), initial_weights())


def test_the_operator_skips_a_round_whose_survivors_are_gone_and_no_weights_are_summed_twice(serve, tmp_path):
    overrides = SECURE | {"round.clients": 3, "rounds": 3, "keep_rounds": 1}
    server = serve(overrides)
    play(devices := [Masked(server, number) for number in range(3)], WHOLE)
    play(devices, PHASES[:3])
    eventually(lambda: read_header(tmp_path / "run").fixed_cohort.round == 2, "the unmasking")
    server.stop()
    first, server = fedort.Run(tmp_path / "run").weights(1), serve(overrides, status=0)
    rest = [Masked(server, number) for number in range(2)]
    eventually(lambda: facts(server)["state"] == "round 2 needs c2 again", "the stall")

    request = make_request({"round.clients": 2}, None, True, None)
    assert send_request(tmp_path / "run", request, PATIENCE)[0] == "{ round = 2, extrapolate = 0 }"
    play(rest, WHOLE)
    leave(rest)
    start = initial_weights()
    moved = {name: 2 * first[name] - start[name] for name in first}
    mean = np.average([device.change for device in rest], axis=0, weights=[1, 2])
    run = server.wait(PATIENCE)
    reached = np.concatenate([(run.weights()[name] - moved[name]).ravel() for name in run.weights()])
    np.testing.assert_allclose(reached, mean, atol=1e-6)
    assert [line["clients"] for line in run.metrics] == [3, 0, 2]


@pytest.mark.parametrize("how", ["standby", "rollback"])
def test_weights_that_may_have_been_summed_from_are_moved_first(serve, tmp_path, how):
    server = serve(overrides := SECURE | {"round.clients": 3, "round.min_clients": 2, "rounds": 6})
    play(devices := [Masked(server, number) for number in range(3)], WHOLE)
    devices[0].take_lease()
    back_up(folder := tmp_path / "run", tmp_path / "copy")
    play(devices, WHOLE)
    devices[0].take_lease()
    if how == "standby":
        server.stop()
        shutil.rmtree(folder)
        (tmp_path / "copy").rename(folder)
        serve(overrides)
    else:
        send_request(folder, make_request({}, 1, False, None), PATIENCE)
    run, number = fedort.Run(folder), 2 if how == "standby" else 4
    eventually(lambda: len(run.metrics) == number, "the skipped round")
    first, start = run.weights(1), initial_weights()
    assert_same_weights(run.weights(), {name: 2 * first[name] - start[name] for name in first}, 1e-6)


def test_a_restart_before_unmasking_leaves_the_cohort_free(serve):
    server = serve(overrides := SECURE | {"round.clients": 3})
    play([Masked(server, number) for number in range(3)], PHASES[:2])
    server.stop()
    server = serve(overrides)
    play(devices := [Masked(server, number) for number in (0, 1, 5)], WHOLE)
    leave(devices)
    assert_is_the_mean(server.wait(PATIENCE), devices, devices)


@pytest.mark.parametrize("fault", ["keys", "turn", "plain", "shares", "restart"])
def test_a_bad_message_costs_only_its_sender(serve, fault):
    server = serve(SECURE | {"round.clients": 4, "round.min_clients": 3})
    *good, bad = devices = [Masked(server, number) for number in range(4)]
    bad.take_lease()
    if fault == "keys":
        assert "unusable" in bad.exchange(keys=bytes(96), examples=1).refusal
    elif fault == "turn":
        assert "out of turn" in bad.exchange(phase=pb.PHASE_UNMASKING).refusal
    elif fault == "plain":
        assert "out of turn" in bad.send(bytes(4 * SIZE + 8))
    else:
        bad.keys()
    play(good, ["keys"])
    if fault == "shares":
        bad.prompt(keys=bad.masker.keys, examples=1)
        bad.exchange(phase=pb.PHASE_SHARES, items={0: b"?"})
    elif fault == "restart":
        again, bundle = Device(server.address, "c3"), bad.describe()["bundle.json"].digest
        request = pb.CheckInRequest(
            caller=again.caller, bundle_sha256=bundle, earlier_instances=[bad.caller.instance]
        )
        assert not again.stub.CheckIn(request, PATIENCE).HasField("lease")
        devices.append(again)
    play(good, [*PHASES[1:3], "unmasking" if fault in ("shares", "restart") else "enough"])
    leave(devices)
    assert_is_the_mean(server.wait(PATIENCE), good, devices[:4])


def test_a_call_out_of_turn_right_after_the_vector_does_not_lose_that(serve, monkeypatch):
    add, refused = SecureCollector._add, threading.Event()
    monkeypatch.setattr(
        SecureCollector, "_add", lambda *both: refused.wait(PATIENCE) and add(*both)
    )  # a backlog
    server = serve(SECURE | {"round.clients": 3})
    hasty, *others = devices = [Masked(server, number) for number in range(3)]
    play(devices, PHASES[:2])
    hasty.vector()
    assert "out of turn" in hasty.exchange(phase=pb.PHASE_UNMASKING).refusal
    refused.set()
    play(others, PHASES[2:])
    leave(devices)
    assert_is_the_mean(server.wait(PATIENCE), devices, devices)


def test_a_device_that_wants_more_survivors_is_left_out_while_that_is_possible(serve):
    server = serve(SECURE | {"round.clients": 6})
    wary, leaving, *others = devices = [Masked(server, number) for number in range(6)]
    wary.keys(min_cohort=6)
    play(devices[1:], ["keys"])
    play([wary, *others], ["shares"])
    leaving.leave()
    play(others, PHASES[2:])
    leave(devices)
    assert_is_the_mean(server.wait(PATIENCE), others, devices)


def test_a_survivor_that_restarts_with_other_data_repeats_its_update(serve, simulate, tmp_path):
    overrides, path = SECURE | {"round.clients": 2}, tmp_path / "clients/ada.npz"
    for name in "bob", "cyd":
        path.with_stem(name).unlink()
    alone = simulate({"rounds": 1}, "alone").weights()

    for phases in PHASES[:3], PHASES:
        server = serve(overrides)
        with fedort.Client(server.address, path, state_dir=tmp_path / "state") as client:
            partner = Masked(server, 36)  # as many examples as the other has at first
            partner.change[...] = 0
            play([partner], phases)
            if phases == PHASES:
                partner.leave()
                assert client.wait(PATIENCE)
            else:
                partner.prompt(phase=pb.PHASE_VECTOR)
                server.stop()
        federation.save(path, federation.examples(99, seed=5))
    expected = {name: (value + initial_weights()[name]) / 2 for name, value in alone.items()}
    assert_same_weights(server.wait(PATIENCE).weights(), expected, 1e-6)
    assert not list((tmp_path / "state").rglob("0*.safetensors"))


NO_NOISE = {"privacy.noise_multiplier": 0}
ALIKE = {
    "secure": SECURE | {"strategy.name": "scaffold", "compression.download": "fp16"},
    "adaptive": NO_NOISE | {"privacy.clip": {"kind": "adaptive"}, "compression.upload": "int8"},
    "adaptive and secure": NO_NOISE | SECURE | {"privacy.clip": {"kind": "adaptive"}},
    "top-k": {"compression.upload": {"kind": "top-k", "fraction": 0.2}, "strategy.name": "scaffold"},
    "fp16": {"compression.upload": "fp16", "compression.download": "fp16", "strategy.name": "median"},
}


@pytest.mark.parametrize("overrides", ALIKE.values(), ids=ALIKE)
def test_a_deployment_gives_what_was_simulated(serve, simulate, tmp_path, overrides):
    server = serve(overrides | {"rounds": 3, "round.clients": 3, "data.clients": 3})
    deployed, simulated = federate(server, tmp_path), simulate(overrides, "simulated")
    assert_same_weights(deployed.weights(), simulated.weights(), 1e-6)
    for real, modelled in zip(untimed(deployed.metrics), untimed(simulated.metrics), strict=True):
        if "privacy.secure_aggregation" in overrides:
            real["bytes_up"] += 3 * 33  # the last device's shares were not needed
        assert real == pytest.approx(modelled, abs=1e-6)


def test_privacy_secure_aggregation_and_fedadam_learn_together(cli, experiment_file, tmp_path):
    privacy = SECURE | {"privacy.clip": 0.3, "privacy.noise_multiplier": 0.05}
    overrides = privacy | {
        "rounds": 15,
        "round.clients": 3,
        "strategy.name": "fedadam",
        "strategy.server_lr": 0.1,
    }
    server, address = cli.server(experiment_file, tmp_path / "run", overrides)
    clients = [cli.client(address, path, "--min-cohort", 3) for path in (tmp_path / "clients").iterdir()]
    for command in *clients, server:
        command.exits(0)
    last = fedort.Run(tmp_path / "run").metrics[-1]
    assert last["test_accuracy"] > 0.75 and last["train_loss"] is None and last["clients"] == 3
    assert "epsilon" in server.stderr and "not private" not in server.stderr


@pytest.mark.parametrize("local", [False, True])
def test_a_deployments_noise_has_its_deviation_and_is_not_the_seeds(serve, simulate, tmp_path, local):
    overrides = PRIVATE | {"rounds": 30, "round.clients": 3, "local.lr": 0, "privacy.local_noise": local}
    runs = federate(serve(overrides), tmp_path), simulate(overrides, "simulated")
    real, seeded = (np.diff([read_checkpoint(r.folder, n).weights for n in range(31)], axis=0) for r in runs)
    for noise in real, seeded:
        assert noise.std() == pytest.approx(1.5 * 0.1 / 3 * np.sqrt(3 if local else 1), rel=0.09)
    assert abs(np.corrcoef(real.ravel(), seeded.ravel())[0, 1]) < 0.13


def test_the_server_clips_again_and_needs_no_scalar(serve):
    server = serve(PRIVATE | NO_NOISE)
    device = leased(server, "greedy")
    assert device.send(device.delta(5), scalars={}) == ""
    device.leave()
    expected = {name: value + 0.1 / np.sqrt(SIZE) for name, value in initial_weights().items()}
    assert_same_weights(server.wait(PATIENCE).weights(), expected, 1e-6)


def test_a_restarted_device_adds_no_fresh_noise_to_the_same_round(serve, tmp_path):
    overrides = PRIVATE | {"privacy.local_noise": True, "round.clients": 2, "compression.upload": "fp16"}
    kept, steps = StateFolder(tmp_path / "state").kept.folder, []

    def report_once():
        server, reported = serve(overrides), []
        idle = Device(server.address, "idle")
        idle.check_in()

        def note(activity):
            (reported if activity.stage == "reported" else steps).append(activity.stage)

        with fedort.Client(
            server.address, tmp_path / "clients/ada.npz", state_dir=kept.parent, on_progress=note
        ):
            eventually(lambda: reported, "the report")
        server.stop()
        return federation.snapshot(kept), steps.count("training")

    assert report_once() == report_once() != ({}, 0)


@pytest.mark.parametrize(("overrides", "what"), [({}, "an update"), ({"data.standardize": True}, "the sums")])
def test_a_secure_only_device_sends_nothing_in_the_clear(serve, tmp_path, monkeypatch, overrides, what):
    lie = partial(dataclasses.replace, secure_aggregation=True)
    monkeypatch.setattr("fedort.server.served_run.amend_job", lambda job, _: lie(job))
    server = serve(overrides)
    with pytest.raises(fedort.InputError, match=f"asks for {what}.* without secure aggregation"):
        fedort.Client(server.address, tmp_path / "clients/ada.npz", secure_only=True).run()
    assert fedort.Run(tmp_path / "run").metrics == []


def test_a_device_that_wants_a_larger_cohort_stays_out(serve, tmp_path, caplog):
    server, paths = serve(SECURE | {"round.clients": 3}), sorted((tmp_path / "clients").iterdir())
    with ExitStack() as stack:
        for path, least in zip(paths, (None, None, 4), strict=True):
            stack.enter_context(fedort.Client(server.address, path, min_cohort=least))
        run = server.wait(PATIENCE)
    assert read_checkpoint(run.folder, 1).cohort == ("ada", "bob")
    assert "would be of 3 clients, and --min-cohort is 4" in caplog.text


def test_a_server_claims_no_amplification(serve):
    with pytest.raises(fedort.InputError, match="is for simulations"):
        serve(PRIVATE | {"privacy.sampling": "poisson"})
