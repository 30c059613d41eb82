"""Turns the command line into a list of which contender runs which job, and in what order."""

import json
from dataclasses import dataclass, fields, replace

from benchmarks.speed.contenders.job import Job
from benchmarks.speed.launchers import Contender
from benchmarks.speed.workloads import WORKLOADS

SETTINGS = {field.name: field.type for field in fields(Job) if field.repr}


@dataclass(frozen=True)
class Entry:
    """One contender in one workload, with all settings applied to its job."""

    workload: str
    label: str  # a contender's name, and any settings of its own: pfl:processes=1,threads=2
    job: Job

    @property
    def name(self) -> str:
        return self.label.partition(":")[0]

    @property
    def contender(self) -> Contender:
        return WORKLOADS[self.workload].contenders[self.name]


def entries(workloads: list[str], only: list[str], settings: list[str]) -> list[Entry]:
    """The entries to run. A prefix selects a family of workloads: `step` gives `step-cnn` and the rest."""
    chosen = []
    for word in workloads:
        family = [name for name in WORKLOADS if word in (name, name.partition("-")[0])]
        if not family:
            raise ValueError(f"no workload is named {word}; there are {', '.join(WORKLOADS)}")
        for name in family:
            for label in only or WORKLOADS[name].contenders:
                contender, _, own = label.partition(":")
                if contender in WORKLOADS[name].contenders:
                    usual = WORKLOADS[name].contenders[contender].settings
                    job = _changed(WORKLOADS[name].job, [*usual, *settings, *filter(None, own.split(","))])
                    if job.device == "cpu" or WORKLOADS[name].contenders[contender].takes_gpu:
                        chosen.append(Entry(name, label, job))
    if idle := set(only) - {entry.label for entry in chosen}:
        raise ValueError(f"{idle.pop()} is not a contender in {' or '.join(workloads)}")
    if not chosen:
        raise ValueError(f"nobody in {' or '.join(workloads)} runs on a GPU")
    return list(dict.fromkeys(chosen))


def order(rivals: list[Entry], repeats: int) -> list[Entry]:
    """The order of turns. The first contender also runs last, to offset drift in the machine's speed."""
    return rivals * repeats + (rivals[:1] if len(rivals) > 1 else [])


def _changed(job: Job, settings: list[str]) -> Job:
    for setting in settings:
        key, _, text = setting.partition("=")
        if key not in SETTINGS:
            raise ValueError(f"no setting is named {key}; there are {', '.join(SETTINGS)}")
        kind = SETTINGS[key]
        if kind is bool and text not in ("true", "false"):
            raise ValueError(f"{key} is true or false, not {text!r}")
        job = replace(job, **{key: json.loads(text) if kind is bool else kind(text)})
    if job.rounds < 2:
        raise ValueError("a round is timed from the end of the one before it, so rounds is at least 2")
    return job
