"""Writes the report: one self-contained HTML file that compares runs."""

import os
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from fedort.config.experiment import PathLike
from fedort.core.arguments import checked
from fedort.core.errors import InputError, listing
from fedort.core.files import replacing
from fedort.reporting.events import EventLog
from fedort.reporting.grouping import gather
from fedort.reporting.page import render
from fedort.reporting.trials import find_trials
from fedort.store.run import Run


@checked
def report(
    sources: Run | PathLike | Iterable[Run | PathLike],
    output: PathLike,
    *,
    tensorboard: PathLike | None = None,
) -> Path:
    """Write a report on runs, sweeps or folders of them, and return its path.

    With `tensorboard`, each run's metrics are also written below that folder, as TensorBoard's events.
    """
    given = [sources] if isinstance(sources, Run | str | os.PathLike) else sources
    folders = [source.folder if isinstance(source, Run) else Path(source) for source in given]
    target = Path(output)
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target}: a report is one file, whose name ends in .html")
    trials = find_trials(folders)
    logs = [(EventLog(Path(tensorboard) / trial.name), trial) for trial in trials] if tensorboard else []

    page = render(listing((folder.resolve().name for folder in folders), most=3), gather(trials))
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        file.write(page.encode(errors="backslashreplace"))  # a folder's name need not be UTF-8
    for log, trial in logs:
        # Timed as if the run had just ended, for TensorBoard's relative time.
        when = time.time() - sum(line["seconds"] for line in trial.metrics)
        with closing(log):
            for line in trial.metrics:
                when += line["seconds"]
                log.write(line, when)
    return target
