"""The commands of those who operate a federation: `job`, `steer` and `backup`, and a site's `approve`."""

import json
from pathlib import Path
from typing import Any

import click

from fedort.cli import flags
from fedort.cli.commands import fedort
from fedort.cli.terminal import say, tell
from fedort.core.errors import InputError, suggestion
from fedort.core.files import scratch_folder
from fedort.core.text import aligned, moment

_queue = click.argument("queue", type=flags.PATH)
_name = click.argument("name")


@fedort.group()
def job() -> None:
    """Manage the queue of a server that runs with --queue. QUEUE is its folder."""


@job.command()
@_queue
@click.argument("experiment", type=flags.PATH, metavar="EXPERIMENT.toml")
@click.option("--name", help="Default: the experiment file's.")
@flags.overrides
@click.option("--evaluate", "model", type=flags.PATH, metavar="MODEL.onnx|RUN",
              help="Train nothing, and have the experiment's sites score this model.")  # fmt: skip
@click.option("--engine", type=flags.ENGINES, default="auto",
              help="Refuse a model that devices with this engine could not train.")  # fmt: skip
def submit(
    queue: Path,
    experiment: Path,
    name: str | None,
    overrides: dict[str, Any],
    model: Path | None,
    engine: str,
) -> None:
    """Check an experiment, and put it last in the queue."""
    from fedort.config.experiment import Experiment
    from fedort.evaluating.trained import evaluation_of
    from fedort.server import jobs
    from fedort.store.queue import Queue

    settings, stem = Experiment.load(experiment, overrides), experiment.stem
    with scratch_folder() as scratch:
        if model:
            settings, stem = (
                evaluation_of(model, settings, scratch),
                f"evaluate-{model.absolute().stem}",
            )
        entry = jobs.submit(opened := Queue(queue, create=True), settings, name, stem, engine)
    if not opened.is_served:
        tell(
            f"note: no server has this queue yet; start one with: fedort server --queue -o {queue} --listen …"
        )
    say(entry.name)


@job.command("list")
@_queue
@click.option("--json", "as_json", is_flag=True, help="Print everything, for programs.")
def list_jobs(queue: Path, as_json: bool) -> None:
    """Show the jobs, in the order in which they run."""
    from msgspec.structs import asdict

    from fedort.store.queue import Queue

    opened = Queue(queue)
    jobs = [(entry, opened.rounds_done(entry.name)) for entry in opened.jobs()]
    if as_json:
        rows = [asdict(j) | {"round": done, "folder": str(opened.run_folder(j.name))} for j, done in jobs]
        say(*json.dumps(rows, indent=2).splitlines())
        return
    cells = [(j.name, j.state, f"{done}/{j.rounds}", moment(j.changed), j.error) for j, done in jobs]
    say(*aligned([("name", "state", "rounds", "since", ""), *cells], "<<><<"))
    if not opened.is_served:
        tell("note: no server is running this queue")


@job.command()
@_queue
@_name
def pause(queue: Path, name: str) -> None:
    """Set a job aside, with its completed rounds. The next one starts."""
    from fedort.store.queue import Queue

    Queue(queue).set_aside(name, "paused")


@job.command()
@_queue
@_name
def cancel(queue: Path, name: str) -> None:
    """End a job, and tell its devices. Its completed rounds stay."""
    from fedort.store.queue import Queue

    Queue(queue).set_aside(name, "cancelled")


@job.command()
@_queue
@_name
@click.option("--rounds", type=click.IntRange(1, 2**40), metavar="N", help="Its new number of rounds in all.")
def resume(queue: Path, name: str, rounds: int | None) -> None:
    """Queue a job again. It goes on after the one that is running."""
    from fedort.store.queue import Queue

    Queue(queue).resume(name, rounds)


@fedort.command()
@click.argument("run", type=flags.PATH)
@flags.overrides
@click.option("--back-to", type=click.IntRange(min=0), metavar="N", help="Go on from that round's model.")
@click.option("--skip-round", is_flag=True, help="Give up a secure round whose clients will not come back.")
@click.option("--write-off", type=click.IntRange(min=0), metavar="N",
              help="Count the rounds up to this one as spent, without training.")  # fmt: skip
@click.option("--wait", type=click.FloatRange(min=0), metavar="SECONDS", default=60,
              help="For the server's answer. Default: 60.")  # fmt: skip
def steer(run: Path, overrides: dict[str, Any], wait: float, **detour: Any) -> None:
    """Change a served run's course: its learning rate or cohort, or the round that it goes on from."""
    from fedort.server.steering import make_request, send_request

    if changes := send_request(run, make_request(overrides, **detour), wait):
        say(*changes)
    else:
        tell(f"note: no server has answered yet, so the request waits in {run / 'requests'}")


@fedort.command()
@click.argument("run", type=flags.PATH)
@flags.output("PATH", "The copy's folder. An earlier backup there is brought up to date.")
def backup(run: Path, output: Path) -> None:
    """Copy a run, even while it is being written."""
    from fedort.store.backup import back_up

    made = back_up(run, output)
    say(f"{output}: round {made.round}, after copying {made.copied_bytes:,} bytes")


@fedort.command()
@click.argument("state", type=flags.PATH, metavar="STATE_DIR")
@click.argument("key", required=False)
@click.option("--decline", is_flag=True, help="Refuse the job instead, or withdraw from it.")
def approve(state: Path, key: str | None, decline: bool) -> None:
    """Let a client that runs with --approve take a job. Without a KEY, show the jobs that await that."""
    from fedort.cli.records import open_record, terms_of

    record = open_record(state)
    undecided = {run.terms: run for run in record.runs() if not run.is_over}
    if key is None:
        for run in undecided.values():
            if run.standing == "awaiting approval" and record.approval(run.terms) is None:
                say(run.terms, *(f"  {line}" for line in terms_of(run)))
        return
    if key not in undecided:
        raise InputError(f"{state}: no open job has the key {key}; {suggestion(key, undecided)}")
    record.decide(key, not decline)
    say(f"{'Declined' if decline else 'Approved'}: {terms_of(undecided[key])[0]}")
