"""Neither the number of workers nor an interruption changes a bit of a simulation."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import fedort
from tests.support.commands import eventually, has_ended
from tests.support.federation import ENDLESS, assert_same_weights, untimed
from tests.support.systems import IS_WINDOWS

CROWD = {"data.train": "pooled.npz", "data.clients": 90, "round.clients": 70, "data.holdout": 0.3}
CROWD |= {"local.batch_size": 2, "local.momentum": 0.9}
DEATH = "exited with status 15" if IS_WINDOWS else "was ended by SIGKILL"  # after psutil's kill


def test_one_two_and_five_workers_agree_to_the_bit(simulate):
    first, *others = (simulate(CROWD, f"run-{count}", workers=count) for count in (1, 2, 5))
    assert [line["clients"] for line in first.metrics] == [70] * 3
    for run in others:
        assert_same_weights(run.weights(), first.weights())
        assert untimed(run.metrics) == untimed(first.metrics)


@pytest.fixture
def running(cli, experiment_file, tmp_path):
    """A simulation in full flow, and its workers."""
    command = cli.simulate(experiment_file, tmp_path / "run", CROWD | {"rounds": ENDLESS}, workers=2)
    command.says("round 2/")
    workers = command.children()
    assert len(workers) == 2
    return command, workers


def assert_resumes_to_the_bit(simulate, folder):
    overrides = CROWD | {"rounds": len(fedort.Run(folder).metrics) + 3}
    resumed, straight = simulate(overrides, folder), simulate(overrides, "straight")
    assert_same_weights(resumed.weights(), straight.weights())
    assert untimed(resumed.metrics) == untimed(straight.metrics)
    assert not list(folder.rglob("*.partial"))


def test_sigkill_and_resume(running, simulate, tmp_path):
    command, workers = running
    command.kill()
    eventually(lambda: all(map(has_ended, workers)), "the orphaned workers to end")
    assert_resumes_to_the_bit(simulate, tmp_path / "run")


def test_a_killed_worker_is_an_error(running):
    command, workers = running
    workers[1].kill()
    command.fails(f"worker {workers[1].pid} {DEATH}", "resumes", status=1)
    assert all(map(has_ended, workers))


def test_a_worker_killed_between_rounds_is_an_error(simulate, tmp_path):
    earlier = set(psutil.Process().children())

    def kill_the_worker(_):
        (worker,) = set(psutil.Process().children()) - earlier
        worker.kill()
        eventually(lambda: has_ended(worker), "the worker to end")

    with pytest.raises(fedort.FedortError, match=DEATH):
        simulate(on_round=kill_the_worker)
    assert fedort.Run(tmp_path / "run").kept_rounds == [1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.linux("a process's memory maps")
def test_an_interrupt_leaves_a_resumable_run_and_nothing_else(running, cli, simulate, tmp_path, number):
    command, workers = running
    mapped = {Path(region.path) for worker in workers for region in worker.memory_maps()}
    os.killpg(command.process.pid, number)  # as a terminal does
    command.fails("stopped", status=128 + number)
    assert all(map(has_ended, workers))
    assert not [path for path in mapped if path.is_relative_to("/dev/shm") and path.exists()]
    assert not list(cli.scratch.iterdir())
    assert_resumes_to_the_bit(simulate, tmp_path / "run")


def test_a_run_has_one_writer_and_any_number_of_readers(cli, experiment_file, simulate, tmp_path):
    cli.simulate(experiment_file, tmp_path / "run", {"rounds": ENDLESS, "keep_rounds": 1}).says("round 1/")
    with pytest.raises(fedort.InputError, match="another fedort process is writing this run"):
        simulate()
    run = fedort.Run(tmp_path / "run")
    goal = len(run.metrics) + 100
    # Each round removes the checkpoint that a reader may be about to open.
    eventually(lambda: [run.weights() for _ in range(20)] and len(run.metrics) > goal, "more rounds")


def test_a_script_without_a_main_guard_runs_once(cli, experiment_file, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import fedort\nprint(fedort.simulate({experiment_file.name!r}, 'run').kept_rounds)\n")
    assert cli.python(script, cwd=tmp_path).exits(0).stdout == "[1, 2, 3]\n"


def test_a_simulation_needs_data_and_a_worker(simulate, tmp_path):
    with pytest.raises(fedort.InputError, match=r"data\.train is required"):
        simulate({"data.train": None})
    with pytest.raises(fedort.InputError, match="workers must be at least 1"):
        simulate(workers=0)
    with pytest.raises(fedort.InputError, match="holds only 3 clients"):
        simulate({"round.clients": 4})
    assert not (tmp_path / "run").exists()


def test_a_signal_that_a_library_swallows_still_stops_the_run(cli, experiment_file, tmp_path):
    (tmp_path / "deaf.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGTERM)\nexcept BaseException: pass\nnothing = id"
    )
    command = cli.simulate(
        experiment_file, tmp_path / "run", {"rounds": ENDLESS, "callbacks": "deaf:nothing"}
    )
    command.fails("stopped", status=143)
