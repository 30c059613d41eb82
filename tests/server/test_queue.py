"""A server with a queue, its operator's commands, and clients that stay."""

import json
import threading
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

import fedort
from fedort.cli.records import client_facts
from fedort.server import jobs
from fedort.server.host import Host
from fedort.server.queue_server import QueueServer
from fedort.store.queue import Queue
from fedort.store.site_record import SiteRecord
from tests.support import federation
from tests.support.commands import KILLED, PATIENCE, as_options, eventually
from tests.support.devices import Device, status_of
from tests.support.federation import ENDLESS, assert_same_weights
from tests.support.status import facts
from tests.support.systems import IS_WINDOWS


class Federation:
    """A queue's server in this process."""

    def __init__(self, experiment_file, stack):
        self.folder, self._file, self._stack = experiment_file.parent, experiment_file, stack
        self.queue, self.host = Queue(self.folder / "queue", create=True), Host("127.0.0.1:0", None, False, 0)
        serving = threading.Thread(
            target=QueueServer(Queue(self.queue.folder), self.host, lambda *_: None).run
        )
        serving.start()
        stack.callback(serving.join)
        stack.callback(self.host.interrupt)
        eventually(lambda: self.host.status.port, "the server")
        self.address, self.status_url = str(self.host.address), f"http://{self.host.status}/"

    def submit(self, name, overrides=None):
        experiment = fedort.Experiment.load(self._file, {"round.clients": 1} | (overrides or {}))
        jobs.submit(self.queue, experiment, name, "", "auto")
        return fedort.Run(self.queue.run_folder(name))

    def client(self, name, data=None, **options):
        options = {"id": name, "stay": True, "state_dir": self.folder / name} | options
        client = fedort.Client(self.address, data or self.folder / f"clients/{name}.npz", **options)
        return self._stack.enter_context(client)

    def reaches(self, name, state):
        found = lambda: [job for job in self.queue.jobs() if (job.name, job.state) == (name, state)]  # noqa: E731
        return eventually(found, f"{name} to be {state}")[0]

    def record(self, client):
        is_there = (self.folder / client / "client.json").exists()
        return (
            {run["job"]["name"]: run for run in client_facts(self.folder / client)["runs"]}
            if is_there
            else {}
        )

    def standing(self, client, job, standing):
        found = lambda: (run := self.record(client).get(job)) and run["standing"] == standing and run  # noqa: E731
        return eventually(found, f"{client} to have {job} as {standing}")


@pytest.fixture
def fed(experiment_file, monkeypatch):
    for name in "lease_manager.HEARTBEAT", "service.HEARTBEAT", "switchboard._POLL", "dispatcher._SWEEP":
        monkeypatch.setattr(f"fedort.server.{name}_SECONDS", 0.1)
    with ExitStack() as stack:
        yield Federation(experiment_file, stack)


def test_jobs_are_paused_resumed_and_cancelled_and_a_failure_stops_no_other(fed, simulate):
    stateful = {"round.clients": 3, "strategy.name": "scaffold", "data.clients": 3}
    long = fed.submit("long", stateful | {"rounds": ENDLESS})
    (
        fed.submit("doomed", {"local.lr": 1e30}),
        fed.submit("skipped"),
        fed.submit("endless", {"rounds": ENDLESS}),
    )
    fed.queue.set_aside("skipped", "cancelled")
    for name in federation.CLIENT_SIZES:
        fed.client(name)
    eventually(lambda: len(long.metrics) > 2, "some rounds")
    fed.queue.set_aside("long", "paused")
    assert "diverged" in fed.reaches("doomed", "failed").error
    fed.standing("ada", "endless", "joined")
    fed.queue.resume("long", rounds := len(long.metrics) + 2)
    fed.queue.set_aside("endless", "cancelled")
    fed.reaches("long", "complete")

    assert_same_weights(long.weights(), simulate(stateful | {"rounds": rounds}).weights(), 1e-6)
    assert fed.standing("ada", "endless", "stopped")["reason"] == "its operator has cancelled it"
    assert "skipped" not in fed.record("ada") and facts(fed)["state"] == f"complete, {rounds} of {rounds}"
    with pytest.raises(fedort.InputError, match="give it more than"):
        fed.queue.resume("long", None)
    fed.queue.resume("long", rounds + 1)
    eventually(lambda: len(long.metrics) == rounds + 1, "the extension")


def test_a_run_that_does_not_fit_is_declined_and_the_client_stays(fed, monkeypatch):
    monkeypatch.setattr("fedort.client.attendance._RETRY_SECONDS", (0.1, 0.1))
    fed.submit("wide", {"model.name": "mlp", "model.input_shape": [9], "data.train": "", "data.test": ""})
    fed.submit("fitting")
    fed.client("ada")
    assert "the model needs (37, 9)" in fed.standing("ada", "wide", "declined")["reason"]
    (site,) = eventually(lambda: facts(fed)["devices"], "the site")
    assert (site["id"], site["state"]) == ("ada", "declined: its data does not fit")
    fed.queue.set_aside("wide", "paused")
    fed.reaches("fitting", "complete")

    fed.queue.resume("wide", None)
    federation.save(fed.folder / "ada.npz", federation.examples(20, 0, features=9)).replace(
        fed.folder / "clients/ada.npz"
    )
    fed.reaches("wide", "complete")


def test_a_client_that_was_away_at_the_end_finds_out(fed, caplog):
    caplog.set_level("INFO", "fedort")
    fed.submit("first", {"rounds": ENDLESS})
    is_charging = [True]
    once, staying = fed.client("ada", stay=False, eligible=lambda: is_charging[0]), fed.client("bob")
    fed.standing("ada", "first", "joined"), fed.standing("bob", "first", "joined")
    is_charging[0] = False
    staying.stop()
    eventually(lambda: not facts(fed)["connected"], "both to leave")
    fed.queue.set_aside("first", "cancelled")
    fed.submit("second", {"round.clients": 3})
    fed.reaches("second", "running")

    is_charging[0] = True
    with pytest.raises(fedort.FedortError, match="its operator has cancelled it"):
        once.wait(PATIENCE)
    staying.start()
    fed.standing("bob", "first", "stopped"), fed.standing("bob", "second", "joined")


def test_a_client_that_does_not_stay_keeps_to_its_own_job_even_after_a_restart(fed):
    fed.submit("own", {"rounds": ENDLESS}), fed.submit("other")
    once, _ = fed.client("ada", stay=False), fed.client("bob")
    fed.standing("ada", "own", "joined"), fed.standing("bob", "own", "joined")
    fed.queue.set_aside("own", "paused")
    fed.standing("bob", "other", "complete")
    once.stop()
    fed.queue.set_aside("own", "cancelled")
    fed.standing("bob", "own", "stopped")
    once.start()
    with pytest.raises(fedort.FedortError, match="cancelled"):
        once.wait(PATIENCE)
    assert list(fed.record("ada")) == ["own"]


def test_the_state_of_old_runs_is_pruned_and_their_record_is_kept(fed, monkeypatch):
    monkeypatch.setattr("fedort.client.membership._KEPT_RUNS", 2)
    for name in "abc":
        fed.submit(name, {"strategy.personal": "b2"})
    fed.client("ada")
    sent = fed.standing("ada", "c", "complete")["sent"]
    assert len(list((fed.folder / "ada/kept").iterdir())) == 2 and list(fed.record("ada")) == list("abc")
    assert [(s["round"], s["kind"], s["form"], s["bytes"], s["scalars"]["examples"]) for s in sent] == [
        (number, "train", "plain", 4 * 80, 37) for number in (1, 2, 3)
    ]


def test_no_data_is_read_before_approval_and_new_terms_need_it_again(fed, cli):
    reads = []
    fed.submit("first"), fed.submit("second")
    fed.client("ada", lambda: reads.append(1) or fed.folder / "clients/ada.npz", approve=True)
    fed.standing("ada", "first", "awaiting approval")
    key, *terms = cli("approve", fed.folder / "ada").exits(0).stdout.splitlines()
    assert "first (trains for 3 rounds with fedavg; no privacy)" in terms[0] and not reads
    eventually(
        lambda: [d["state"] for d in facts(fed)["devices"]] == ["awaits its site's approval"], "the page"
    )
    cli("approve", fed.folder / "ada", key).exits(0)
    fed.reaches("first", "complete")

    fed.standing("ada", "second", "awaiting approval")
    record = SiteRecord(fed.folder / "ada")
    record.decide(record.runs()[-1].terms, approved=False)
    assert fed.standing("ada", "second", "declined")["sent"] == []
    fed.queue.set_aside("second", "cancelled")
    fed.queue.resume("first", 50)
    fed.standing("ada", "first", "awaiting approval")
    assert len(reads) == 3
    assert "3 x updates (plain); 996 bytes" in cli("inspect", fed.folder / "ada").exits(0).stdout


def test_a_job_only_evaluates_the_model_that_it_was_given(fed, cli, experiment_file, simulate, tmp_path):
    trained = simulate({"data.standardize": True})
    options = as_options({"data.clients": 3, "evaluation.metrics": ["f1"]})
    submitted = cli(
        "job", "submit", fed.queue.folder, experiment_file, "--evaluate", trained.folder, *options
    )
    assert submitted.exits(0).stdout == "evaluate-run\n"
    seen = []
    for name in federation.CLIENT_SIZES:
        fed.client(name, approve=lambda job: seen.append(job.kind) or True)
    fed.reaches("evaluate-run", "complete")
    (line,) = fedort.Run(fed.queue.run_folder("evaluate-run")).metrics
    expected = fedort.evaluate(trained, tmp_path / "clients", metrics=["f1"])
    for key in "loss", "f1", "loss/bob", "examples":
        np.testing.assert_allclose(line[f"holdout_{key}"], expected[key], 1e-5)
    assert seen == ["evaluate"] * 3 and [s["kind"] for s in fed.record("ada")["evaluate-run"]["sent"]] == [
        "evaluate"
    ]


def test_a_job_keeps_the_model_that_was_submitted(fed, finished_run):
    fed.submit("first", {"rounds": ENDLESS})
    model = federation.write_model(fed.folder / "model.onnx")
    run = fed.submit("second", {"model.path": model, "round.clients": 3})
    model.write_text("the next job's")
    fed.queue.set_aside("first", "cancelled")
    for name in federation.CLIENT_SIZES:
        fed.client(name)
    fed.reaches("second", "complete")
    assert_same_weights(run.weights(), finished_run.weights(), 1e-6)


def test_a_device_of_release_1_is_told_to_wait_for_a_job(fed):
    assert status_of(Device(fed.address, "old").describe) == ("RESOURCE_EXHAUSTED", "no job is running")
    assert facts(fed)["state"] == "waiting for a job"


def test_no_job_gets_a_name_that_windows_forbids(experiment_file, tmp_path):
    experiment = fedort.Experiment.load(experiment_file, {"round.clients": 1})
    submit = partial(jobs.submit, Queue(tmp_path / "queue", create=True), experiment, engine="auto")
    for name in "nul", "first.":
        with pytest.raises(fedort.InputError, match=f"Windows cannot have a folder named {name}"):
            submit(name, "")
    assert submit(None, "con.v2.").name == "job-con.v2"


def test_the_commands_refusals(cli, experiment_file, tmp_path):
    queue, one = tmp_path / "queue", ["--set", "round.clients=1"]
    cli("job", "submit", queue, experiment_file, *one, "--name", "../up").fails("a job's name")
    cli("job", "submit", queue, experiment_file, *one, "--set", "data.test=absent.npz").fails("absent.npz")
    cli("job", "pause", queue, "experiment").fails("no job is named experiment")
    cli("job", "list", tmp_path).fails("not a fedort queue")
    assert list(queue.glob("runs/*")) == []


@pytest.mark.slow
def test_five_clients_complete_three_jobs_across_a_kill_of_the_server(
    cli, experiment_file, simulate, tmp_path
):
    for name, size in ("dee", 25), ("eve", 44):
        federation.save(tmp_path / f"clients/{name}.npz", federation.examples(size, size))
    sized = {"model.input_shape": [6], "model.classes": 3}
    plans = {
        "experiment": {"strategy.name": "fedadam"},
        "experiment-2": {"model.name": "mlp", "strategy.name": "scaffold", "rounds": 60} | sized,
        "experiment-3": {
            "model.name": "linear",
            "strategy.name": "fedprox",
            "privacy.secure_aggregation": True,
        }
        | sized,
    }
    for name, keys in plans.items():
        keys["data.clients"] = 5
        assert (
            cli("job", "submit", tmp_path / "queue", experiment_file, *as_options(keys)).exits(0).stdout
            == f"{name}\n"
        )
    serve = partial(cli, "server", "--queue", "-o", tmp_path / "queue", "--log-format", "json", "--listen")
    address = (server := serve("127.0.0.1:0")).says(r"listening on (\S+) ")[1]
    clients = [cli.client(address, path, "--stay") for path in (tmp_path / "clients").iterdir()]
    server.says("experiment-2: round 3/")
    server.kill()
    assert Queue(tmp_path / "queue").jobs()[1].state == "running"
    (server := serve(address)).says("job experiment-3 is complete")

    listed = json.loads(cli("job", "list", tmp_path / "queue", "--json").exits(0).stdout)
    assert [(job["name"], job["state"]) for job in listed] == [(name, "complete") for name in plans]
    for job, keys in zip(listed, plans.values(), strict=True):
        assert_same_weights(fedort.Run(job["folder"]).weights(), simulate(keys, job["name"]).weights(), 1e-6)
    assert all(client.process.poll() is None for client in clients)
    server.process.terminate()
    stopped = server.exits(KILLED if IS_WINDOWS else 143)  # Windows has no gentler way
    assert {tuple(json.loads(line)) for line in stopped.stderr.splitlines()} == {("time", "level", "message")}
