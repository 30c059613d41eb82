"""The privacy that a site requires, of honest servers and of ones that misstate their terms."""

from dataclasses import replace

import pytest

import fedort
from fedort.cli.records import client_facts
from fedort.client.demands import Demands
from fedort.config.settings import LocalSettings
from fedort.rounds.messages import Clipping, Task
from fedort.store.site_record import RunRecord
from tests.support.commands import PATIENCE

PRIVATE = {"rounds": 4, "privacy.clip": 0.1, "privacy.epsilon": 3}
LOCAL = PRIVATE | {"privacy.local_noise": True}


def take_part(server, tmp_path, **options):
    return fedort.Client(
        server.address, tmp_path / "clients/ada.npz", state_dir=tmp_path / "ada", **options
    ).run()


def sent(tmp_path):
    return client_facts(tmp_path / "ada")["runs"][0]["sent"]


@pytest.mark.parametrize(
    ("overrides", "options", "cause"),
    [
        ({}, {}, "states no differential privacy"),
        (PRIVATE, {"max_epsilon": 2}, "the run has ε = 2\\.99+ at δ = 1e-05, and this client requires ε ≤ 2"),
        (PRIVATE | {"privacy.delta": 1e-3}, {}, "δ = 0.001"),
        (PRIVATE, {"local_noise": True}, "noise is added by the server"),
    ],
)
def test_a_run_with_too_little_privacy_is_declined(serve, tmp_path, caplog, overrides, options, cause):
    caplog.set_level("INFO", "fedort")
    with pytest.raises(fedort.InputError, match=cause):
        take_part(serve(overrides), tmp_path, **{"max_epsilon": 3} | options)
    assert "client ada declined: it requires more privacy" in caplog.text and sent(tmp_path) == []


@pytest.mark.parametrize("clip", [0.1, "adaptive"])
def test_the_device_s_own_count_admits_a_run_that_spends_just_its_limit(serve, tmp_path, clip):
    server = serve(LOCAL | {"privacy.clip": clip})
    assert take_part(server, tmp_path, max_epsilon=3, local_noise=True)
    assert server.wait(PATIENCE).metrics[-1]["epsilon"] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "claims", "options", "cause", "updates"),
    [
        ({}, {"epsilon": 1, "delta": 1e-5}, {"max_epsilon": 2}, "without the differential privacy", 0),
        (LOCAL, {"epsilon": 1}, {"max_epsilon": 2.2, "local_noise": True}, r"bring ε to 2\.5", 2),
        (PRIVATE, {"local_noise": True}, {"max_epsilon": 3, "local_noise": True}, "would bring ε", 0),
        ({}, {"kind": "evaluate"}, {}, "said would only evaluate", 0),
    ],
)
def test_each_task_is_held_to_the_terms(
    serve, tmp_path, monkeypatch, overrides, claims, options, cause, updates
):
    monkeypatch.setattr("fedort.server.served_run.amend_job", lambda job, _: replace(job, **claims))
    server = serve(overrides)
    for _ in range(2):  # a restart forgets nothing
        with pytest.raises(fedort.InputError, match=cause):
            take_part(server, tmp_path, **options)
    assert len(sent(tmp_path)) == updates


def test_a_round_that_is_asked_for_again_with_less_noise_is_counted_again():
    demands, run = (
        Demands(1, local_noise=True),
        RunRecord(key="", server="", job={}, terms="", first_seen=0, changed=0),
    )

    def ask(number, noise):
        task = Task("train", number, 0, LocalSettings(), clipping=Clipping(1, noise=noise))
        return demands.check_task(task, fedort.Job(), run)

    assert [ask(2, 10), ask(2, 10), ask(2, 5)] == [True, False, True] and run.precision == pytest.approx(
        1 / 25
    )
    for number, noise, cause in (2, 0, "would bring ε"), (1, 99, "has gone back"), (3, 5, r"bring ε to 1\.0"):
        with pytest.raises(fedort.InputError, match=cause):
            ask(number, noise)
