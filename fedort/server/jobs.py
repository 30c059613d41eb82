"""Submitting a job: its experiment is checked, and its run is prepared in the queue's folder."""

import re
import time
from typing import Any

from fedort.config.experiment import Experiment
from fedort.config.settings import ModelSettings
from fedort.core.errors import InputError
from fedort.core.file_names import is_device
from fedort.core.files import remove_folder
from fedort.engine.compute import Compute
from fedort.preparation.given import GivenModel
from fedort.run.plan import Hooks
from fedort.run.writer import Writer
from fedort.server.served_run import check_servable, plan_for_devices
from fedort.store.bundle import Bundle
from fedort.store.journal import Journal, open_journal
from fedort.store.queue import Entry, Queue
from fedort.store.run import is_run, read_header, read_history

_NAME = re.compile(r"\w[\w.+-]{0,63}")


class SubmittedModel(GivenModel):
    """The model that a job's run holds. Its file may have been replaced since, by that of the next job."""

    def identity(self, settings: ModelSettings, bundle: Bundle, journal: Journal) -> dict[str, Any]:
        assert journal.header is not None
        return {key: value for key, value in journal.header.identity.items() if key.startswith("model.")}


def submit(queue: Queue, experiment: Experiment, name: str | None, stem: str, engine: str) -> Entry:
    """Check the experiment, prepare its run, and put it last in the queue.

    Without a `name` it gets `stem`, with a number if that is taken.
    """
    check_servable(experiment)
    with queue.submitting():
        folder = queue.run_folder(name := _free_name(queue, name, stem))
        if is_run(folder) and read_history(folder, read_header(folder)).reached:
            raise InputError(f"{folder}: it holds a run that is not in the queue; choose another --name")
        if is_run(folder):  # a submission was cut short
            remove_folder(folder)
        with open_journal(folder) as journal:
            plan = plan_for_devices(experiment, journal, Hooks(compute=Compute(engine)))
            Writer(plan, journal)
            journal.note_submitted()
        now = time.time()
        entry = Entry(name=name, run_id=plan.run_id, rounds=experiment.rounds, submitted=now, changed=now)
        with queue.editing() as jobs:
            jobs.append(entry)
    return entry


def _free_name(queue: Queue, name: str | None, stem: str) -> str:
    taken = {job.name.casefold() for job in queue.jobs()}  # as some file systems compare them
    if name is None:
        stem = re.sub(r"[^\w.+-]+", "-", stem).lstrip(".+-")[:56].rstrip(".") or "job"
        stem = "job-" * is_device(stem) + stem
        numbered = (stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2)))
        return next(choice for choice in numbered if choice.casefold() not in taken)
    if not _NAME.fullmatch(name):
        raise InputError(f"a job's name is up to 64 letters, digits and . + - _, unlike {name!r}")
    if is_device(name) or name.endswith("."):
        raise InputError(f"Windows cannot have a folder named {name}; choose another --name")
    if name.casefold() in taken:
        raise InputError(f"{queue.folder}: it has a job named {name} already; choose another --name")
    return name
