"""Participation limits, correlated and distributed noise, and DP-SGD's ledger, over gRPC."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from msgspec.structs import replace

import fedort
from fedort.cli.inspection import facts_of
from fedort.client.spending import spent
from fedort.client.turns import Turns
from fedort.config.settings.training import Length, LocalSettings
from fedort.rounds.messages import Limits, Task
from fedort.store.backup import back_up
from fedort.store.client_states import ClientStates
from fedort.store.requests import Request, Requests
from fedort.store.run import read_checkpoint, read_header
from fedort.store.site_ledger import SiteLedger
from fedort.wire import protocol
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import Device
from tests.support.federation import CLIENT_SIZES
from tests.support.permissions import is_private
from tests.support.status import facts

LIMITED = {"privacy": {"clip": 0.1, "noise_multiplier": 2, "min_separation": 2}}
DP_SGD = {"privacy": {"unit": "example", "clip": 0.5, "epsilon": 2}, "rounds": 2}
NAMES = sorted(CLIENT_SIZES)


@pytest.fixture
def device(tmp_path):
    def make(server, name="ada", **options):
        return fedort.Client(
            server.address, tmp_path / f"clients/{name}.npz", state_dir=tmp_path / name, **options
        )

    return make


@pytest.fixture
def federate(serve, device):
    def run(overrides, names=NAMES, **options):
        server = serve(overrides)
        with ExitStack() as stack:
            assert all(
                c.wait(PATIENCE) for c in [stack.enter_context(device(server, n, **options)) for n in names]
            )
        return server.wait(PATIENCE)

    return run


def sent(folder):
    return [line for run in facts_of(folder)["runs"] for line in run["sent"]]


def test_the_cohorts_and_the_accounts_are_the_simulation_s_and_the_buffers_are_guarded(
    federate, simulate, tmp_path
):
    settings = LIMITED | {"rounds": 5, "round.clients": 1, "data.clients": 3, "privacy.noise": "correlated"}
    served, simulated = federate(settings), simulate(settings, "simulated")
    assert served.experiment["privacy"] == simulated.experiment["privacy"]
    assert [line["epsilon"] for line in served.metrics] == [line["epsilon"] for line in simulated.metrics]
    assert all(all(np.diff([line["round"] for line in sent(tmp_path / name)]) >= 2) for name in NAMES)
    back_up(served.folder, tmp_path / "copy")
    for folder in served.folder, tmp_path / "copy":
        assert is_private(folder / "rounds") and read_checkpoint(folder, 5).noise


def test_a_server_says_that_it_waits_for_eligible_devices(serve, device):
    server = serve(LIMITED | {"rounds": 2}, status="0")
    with device(server):
        eventually(lambda: "1 more eligible clients, since" in str(facts(server)), "the stall")
        device(server, NAMES[1]).run()
    assert [read_checkpoint(server.wait(PATIENCE).folder, n).cohort for n in (1, 2)] == [
        ("ada",),
        (NAMES[1],),
    ]


@pytest.mark.parametrize("is_heeded", [True, False], ids=["a server that has forgotten", "one that insists"])
def test_a_device_keeps_to_the_limits_by_its_own_count(
    serve, device, tmp_path, monkeypatch, caplog, is_heeded
):
    settings = LIMITED | {"rounds": 2, "data.clients": 2}
    serve(settings).stop()
    for name in NAMES[:2]:  # as if both had sent an update that a crash has lost
        turns = Turns(ClientStates(tmp_path / name / "kept"), read_header(tmp_path / "run").id, name)
        turns.take(Task("train", 1, 0, None, limits=Limits()))
    if not is_heeded:
        monkeypatch.setattr("fedort.server.collector.Collector.is_eligible", lambda *_: True)
    server = serve(settings)
    with device(server), device(server, NAMES[1]):
        expected = "round 2 is given up" if is_heeded else "by its own count, the participation limits"
        eventually(lambda: expected in caplog.text, "the refusal")
    assert [line["round"] for name in NAMES[:2] for line in sent(tmp_path / name)] == [1]


def test_the_sum_has_the_devices_shares_and_no_noise_of_the_server_s(federate):
    privacy = {"clip": 0.1, "noise_multiplier": 2, "noise": "distributed", "secure_aggregation": True}
    run = federate({"privacy": privacy, "round.clients": 3, "rounds": 6, "local.lr": 0})
    steps = np.diff([read_checkpoint(run.folder, number).weights for number in range(7)], axis=0)
    assert (3 * steps).std() == pytest.approx(2 * 0.1 * (3 / 2) ** 0.5, rel=0.2)


def test_a_site_s_ledger_lasts_across_runs_and_no_server_raises_its_budget(federate, tmp_path):
    ledger, totals = SiteLedger(tmp_path / "ada/ledger"), []
    for _ in range(2):
        run = federate(DP_SGD, ["ada"], budget=3.2)
        assert (
            run.metrics[-1]["epsilon"] == pytest.approx(2, abs=0.01) and run.metrics[-1]["train_loss"] is None
        )
        totals.append(spent(ledger.accounts(), 1e-5))
        shutil.rmtree(run.folder)
    assert 1.99 < totals[0] <= 2 and 2.7 < totals[1] < 3.2
    assert f"ε = {totals[1]:.4g}" in facts_of(tmp_path / "ada")["privacy"]["All runs"]
    with pytest.raises(
        fedort.InputError, match=r"the run's 2 rounds would bring this site's ε to 3\.\d+ over all"
    ):
        federate(DP_SGD, ["ada"], budget=3.2)
    assert len(sent(tmp_path / "ada")) == 4 and spent(ledger.accounts(), 1e-5) == totals[1]


def test_a_site_spends_nothing_on_the_features_of_a_run_that_it_cannot_afford(federate, tmp_path):
    measured = {"privacy.statistics": {"bounds": [-3, 3]}, "data.standardize": True}
    with pytest.raises(fedort.InputError, match="the run's 2 rounds would bring this site"):
        federate(DP_SGD | measured, ["ada"], budget=1.5)
    assert not SiteLedger(tmp_path / "ada/ledger").accounts() and not sent(tmp_path / "ada")


def test_a_repeated_round_of_dp_sgd_is_sent_again_and_charged_once(serve, device, tmp_path):
    for attempt in 1, 2:
        server = serve(DP_SGD | {"round.clients": 2, "rounds": 1})
        with device(server):
            (silent := Device(server.address, "silent")).caller.task_format = 2
            silent.take_lease()
            eventually(lambda attempt=attempt: len(sent(tmp_path / "ada")) == attempt, "the update")
            server.stop()
    first, second = sent(tmp_path / "ada")
    assert (
        first["digest"] == second["digest"]
        and spent(SiteLedger(tmp_path / "ada/ledger").accounts(), 1e-5) <= 2
    )


def test_a_site_is_charged_for_the_steps_that_it_takes_however_they_are_asked_for(
    federate, monkeypatch, tmp_path
):
    def encode(task, encode=protocol.encode_task):
        return encode(replace(task, local=LocalSettings(steps=1, clients={"ada": Length(steps=7)})))

    monkeypatch.setattr(protocol, "encode_task", encode)
    federate(DP_SGD, ["ada"], budget=3)
    assert [
        steps for run in SiteLedger(tmp_path / "ada/ledger").accounts() for *_, steps in run.releases
    ] == [14]


def test_a_site_refuses_to_standardize_by_its_own_data_under_dp_sgd(federate, monkeypatch):
    monkeypatch.setattr("fedort.strategies.protection._against_dp_sgd", lambda _: ())
    with pytest.raises(fedort.InputError, match="by the site's own data would not be private"):
        federate(DP_SGD | {"data.standardize": "site"}, ["ada"])


def test_a_write_off_that_leaves_out_rounds_unlocks_no_backup(federate, experiment_file, tmp_path):
    settings = {"privacy": {"clip": 0.1, "noise_multiplier": 2}, "rounds": 2, "round.clients": 1}
    back_up(federate(settings, ["ada"]).folder, tmp_path / "copy")
    Requests(tmp_path / "copy").post(Request(write_off=1))
    experiment = fedort.Experiment.load(experiment_file, settings | {"rounds": 4})
    with pytest.raises(fedort.InputError, match="is a backup"):
        fedort.Server(experiment, tmp_path / "copy", listen="127.0.0.1:0").start()


@pytest.mark.parametrize(
    ("settings", "demands", "message"),
    [
        (LIMITED, {"budget": 9}, 'needs a run with privacy.unit = "example"'),
        (DP_SGD, {"max_epsilon": 9}, "the run protects each example"),
        (DP_SGD, {"max_epsilon": 1, "budget": 9}, "beyond this client's 1"),
    ],
)
def test_a_site_declines_a_unit_or_an_epsilon_that_it_has_not_agreed_to(federate, settings, demands, message):
    with pytest.raises(fedort.InputError, match=message):
        federate(settings, ["ada"], **demands)


@pytest.mark.parametrize(
    "more", [{}, {"unit": "example"}, {"local_noise": True, "secure_aggregation": True}], ids=str
)
def test_features_are_measured_as_in_a_simulation(federate, simulate, more):
    statistics = {"bounds": [-3, 3], "noise_multiplier": 1e-6}
    settings = {"privacy": {"clip": 0.1, "noise_multiplier": 2, "statistics": statistics} | more}
    settings |= {"data.standardize": True, "round.clients": 3, "rounds": 1}
    served, simulated = (
        read_header(run.folder).schema for run in (federate(settings), simulate(settings, "simulated"))
    )
    np.testing.assert_allclose([served.mean, served.std], [simulated.mean, simulated.std], atol=1e-3)
    assert served.mean != simulated.mean
