"""fedort.exe, installed in a virtual environment under Wine, alone and together with Linux's fedort."""

import os
import shutil
import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest

import fedort
from tests.support.commands import as_options, eventually
from tests.support.federation import (
    CLIENT_SIZES,
    ENDLESS,
    assert_same_weights,
    untimed,
    write_model_with_table,
)

CROWD = {"data.train": "pooled.npz", "data.clients": 12, "strategy.name": "scaffold", "keep_rounds": 2}
# Through pipes, since under Wine 8 Python does not start with a Linux file as its output.
WINE = 'set -o pipefail; { wine "$0" "$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat'


@pytest.fixture
def options(cli, tmp_path):
    """Marks a command as this test's. TMPDIR stays as it is, since Wine finds its server there."""
    marked = {"TMPDIR": os.environ.get("TMPDIR", "/tmp"), "WINE_TEST": str(cli.scratch)}
    return {"cwd": tmp_path, "environment": marked}


@pytest.fixture
def linux(cli, options):
    return partial(cli, **options)


@pytest.fixture
def windows(cli, options):
    yield partial(cli.python, "-c", WINE, os.environ["WINDOWS_FEDORT"], interpreter="bash", **options)
    for process in processes_of(cli):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def processes_of(cli, word=""):
    """This test's commands with a word in them, the oldest first. Wine detaches them from their parents."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_ours = process.environ().get("WINE_TEST") == str(cli.scratch) and process.name() != "bash"
            if is_ours and word in " ".join(process.cmdline()):
                found.append(process)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def simulating(start, output, overrides, workers=2):
    return start("simulate", "experiment.toml", "-o", output, "--workers", workers, *as_options(overrides))


def test_the_demo(windows, tmp_path):
    assert "Test accuracy: 9" in windows("demo", "-o", "démo 試").exits(0).stdout
    assert (tmp_path / "démo 試/digits.onnx").is_file()


def test_a_killed_simulation_leaves_no_worker_and_resumes_to_the_bit(cli, windows, experiment_file, tmp_path):
    simulating(windows, "run", CROWD | {"rounds": ENDLESS}).says("round 2/")
    assert len(processes_of(cli, "pool.process")) == 2  # and no launchers of theirs
    simulating(windows, "run", CROWD).fails("another fedort process is writing this run")
    processes_of(cli, "simulate")[-1].kill()  # Python itself, which its launchers have started
    eventually(lambda: not processes_of(cli), "the workers to end")

    overrides = CROWD | {"rounds": len(fedort.Run(tmp_path / "run").metrics) + 3}
    simulating(windows, "run", overrides).exits(0)
    simulating(windows, "straight", overrides, workers=1).exits(0)
    resumed, straight = fedort.Run(tmp_path / "run"), fedort.Run(tmp_path / "straight")
    assert_same_weights(resumed.weights(), straight.weights())
    assert untimed(resumed.metrics) == untimed(straight.metrics)


def test_a_run_moves_to_windows_and_back(linux, windows, simulate, tmp_path):
    for rounds, start in enumerate((linux, windows, linux), start=1):
        simulating(start, "moved", CROWD | {"rounds": rounds}, workers=1).exits(0)
    assert_same_weights(fedort.Run(tmp_path / "moved").weights(), simulate(CROWD).weights(), 1e-6)


@pytest.mark.parametrize(("serves", "joins"), [("linux", "windows"), ("windows", "linux")])
def test_a_federation_with_tls_outlives_a_killed_server(cli, request, simulate, serves, joins, tmp_path):
    serves, joins = request.getfixturevalue(serves), request.getfixturevalue(joins)
    overrides = {"data.clients": 3, "strategy.name": "scaffold"}
    serves("enroll", *CLIENT_SIZES).exits(0)

    def serve(address, rounds):
        options = "--listen", address, "--credential", "credentials/server.pem", "--set", f"rounds={rounds}"
        return serves("server", "experiment.toml", "-o", "served", *options, *as_options(overrides))

    def join(name):
        options = "--credential", f"credentials/devices/{name}.pem", "--state-dir", name
        return joins("client", "--server", address, "--data", f"clients/{name}.npz", *options)

    server = serve("127.0.0.1:0", ENDLESS)
    address = server.says(r"listening on (\S+) ")[1]
    clients = list(map(join, CLIENT_SIZES))
    server.says("round 2/")
    processes_of(cli, "--listen")[0].kill()  # on Windows that is the launcher, which must take Python with it
    eventually(lambda: not processes_of(cli, "--listen"), "the server to end")

    rounds = len(fedort.Run(tmp_path / "served").metrics) + 3
    for command in serve(address, rounds), *clients:
        command.exits(0)
    simulated = simulate(overrides | {"rounds": rounds})
    assert_same_weights(fedort.Run(tmp_path / "served").weights(), simulated.weights(), 1e-6)


def test_a_client_replaces_mapped_weights_for_a_queue_s_next_job(windows, simulate, tmp_path):
    shutil.copytree(tmp_path / "clients", tmp_path / "one", ignore=shutil.ignore_patterns("bob*", "cyd*"))
    alone = {"data.train": "one", "data.clients": 1}
    jobs = {f"job-{n}": write_model_with_table(tmp_path / f"{n}.onnx", n) | alone for n in (1, 2)}
    for name, keys in jobs.items():
        windows("job", "submit", "queue", "experiment.toml", "--name", name, *as_options(keys)).exits(0)
    server = windows("server", "--queue", "-o", "queue", "--listen", "127.0.0.1:0")
    address = server.says(r"listening on (\S+) ")[1]
    client = windows("client", "--server", address, "--data", "one/ada.npz", "--stay", "--state-dir", "ada")
    eventually(lambda: "job-2 is complete" in server.stderr or "denied" in client.stderr, "both jobs")
    assert "denied" not in client.stderr
    for name, keys in jobs.items():
        served = fedort.Run(tmp_path / "queue/runs" / name)
        assert_same_weights(served.weights(), simulate(keys, name).weights(), 1e-6)


@pytest.mark.parametrize("work", [["experiment.toml", "--set", "data.clients=3"], ["--queue"]])
def test_ctrl_c_stops_a_waiting_server(cli, windows, experiment_file, work):
    server = windows("server", *work, "-o", "served", "--listen", "127.0.0.1:0")
    server.says("listening on")
    for process in processes_of(cli, "--listen"):
        process.send_signal(signal.SIGINT)  # which Wine turns into a console's Ctrl-C
    server.fails("stopped", status=130)


def test_the_other_commands(windows, small_model, experiment_file, tmp_path):
    shutil.copy(small_model, tmp_path)
    for line in (
        "doctor",
        "prepare model.onnx -o bundle",
        "sweep experiment.toml -o sweep --grid local.lr=0.1,0.2 --workers 1",
        "report sweep -o report.html",
        "backup sweep/local.lr=0.1/seed-7 -o copy",
        "inspect copy",
        "export copy -o trained.onnx",
        "evaluate trained.onnx --data test.npz",
        "partition pooled.npz -o sites",
    ):
        windows(*line.split()).exits(0)
    assert len(fedort.Run(tmp_path / "copy").metrics) == 3
