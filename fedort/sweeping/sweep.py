"""Simulate an experiment at each point of a grid, with several seeds."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from fedort.config.experiment import Experiment, PathLike
from fedort.core.arguments import check_options, checked
from fedort.core.errors import DivergedError, InputError
from fedort.reporting import events
from fedort.reporting.figures import Group
from fedort.reporting.trials import NOTE, Note, Trial, read_note
from fedort.rounds.messages import Metrics
from fedort.run.callbacks import OnRound
from fedort.simulation.simulate import simulate
from fedort.store.documents import write_document
from fedort.store.run import is_run, read_metrics
from fedort.sweeping.dry_run import dry_run
from fedort.sweeping.grid import Point, describe, expand
from fedort.sweeping.results import RUNS, SUMMARY, Results, write_csv

log = logging.getLogger(__name__)

RunWatcher = Callable[[Experiment, Path], AbstractContextManager[OnRound | None]]


@checked
def sweep(
    experiment: Experiment | PathLike,
    output: PathLike,
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    tensorboard: PathLike | None = None,
    watch: RunWatcher | None = None,
    **options: Any,
) -> Results:
    """Run each combination of the grid's values with each seed into the folder `output`, or resume there.

    `grid` and `overrides` have dotted keys. `watch(experiment, folder)` is entered around each run, and
    yields its `on_round`. The other options, such as `workers`, are `simulate`'s.
    """
    check_options(simulate, options)
    _require_files(options)
    folder = Path(output)
    points = expand(experiment, grid or {}, seeds, overrides or {})
    known = _known_runs(folder)
    places = [
        [known.get(point.fingerprint(e), folder / point.name / f"seed-{e.seed}") for e in point.experiments]
        for point in points
    ]
    dry_run([p for p, row in zip(points, places, strict=True) if not any(map(is_run, row))], options)
    jobs = [
        (point, settings, place)
        for point, row in zip(points, places, strict=True)
        for settings, place in zip(point.experiments, row, strict=True)
    ]
    # Runs that exist go first, so that a change which they refuse stops the sweep before anything new.
    # Then one seed at a time, so that an interrupted sweep has covered the grid.
    jobs.sort(key=lambda job: (not is_run(job[2]), job[1].seed))
    for number, (point, settings, place) in enumerate(jobs, start=1):
        log.info("run %d of %d: %s", number, len(jobs), describe(point.values | {"seed": settings.seed}))
        with ExitStack() as stack:
            watchers = [watch(settings, place) if watch else nullcontext()]
            if tensorboard:
                watchers.append(events.tensorboard(Path(tensorboard) / place.relative_to(folder)))
            _run(point, settings, place, [stack.enter_context(watcher) for watcher in watchers], options)

    groups = [
        Group([Trial.read(place, place.relative_to(folder).as_posix()) for place in row]) for row in places
    ]
    results = Results([(point.values, group) for point, group in zip(points, groups, strict=True)])
    write_csv(folder / SUMMARY, results.summary)
    write_csv(folder / RUNS, results.runs)
    return results


def _require_files(options: Mapping[str, Any]) -> None:
    """Refuse a model or data in memory. A module would carry each run's result into the next."""
    for name, key in ("model", "model.path"), ("data", "data.train"), ("test", "data.test"):
        if options.get(name) is not None and not (name == "data" and callable(options[name])):
            how = "with fedort.prepare" if name == "model" else "to files"
            raise InputError(f"sweep takes no {name} argument; write it {how}, and name that in {key}")


def _known_runs(folder: Path) -> dict[str, Path]:
    """The runs that earlier sweeps took to an end here, by fingerprint."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file, and a sweep needs a folder")
    runs = sorted(folder.glob("*/seed-*"))
    if is_run(folder) or (not runs and any(path.is_file() for path in folder.rglob("*"))):
        raise InputError(f"{folder}: the folder holds other files and is not a sweep; name another")
    return {note.fingerprint: run for run in runs if (note := read_note(run))}


def _run(
    point: Point, settings: Experiment, folder: Path, listeners: list[OnRound | None], options: dict[str, Any]
) -> None:
    """Simulate or resume one run. A finished one is resumed too, which refuses a changed model or data."""

    def on_round(metrics: Metrics) -> None:
        for listener in filter(None, listeners):
            listener(metrics)

    diverged = None
    try:
        simulate(settings, folder, on_round=on_round, **options)
    except DivergedError as error:
        diverged = str(error)
        log.warning("%s", error)
    note = Note(fingerprint=point.fingerprint(settings), rounds=len(read_metrics(folder)), diverged=diverged)
    write_document(folder / NOTE, note)
