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
from fedort.reporting.single_chart import SUFFIXES, write_chart
from fedort.reporting.trials import find_trials
from fedort.store.run import Run


@checked
def report(
    sources: Run | PathLike | Iterable[Run | PathLike],
    output: PathLike,
    *,
    tensorboard: PathLike | None = None,
    chart: str | None = None,
    against: str = "round",
) -> Path:
    """Write a report on runs, sweeps or folders of them, and return its path.

    An `output` that ends in .svg, .png, .pdf or .csv holds the `chart` of one metric, plotted `against` the
    rounds, "seconds", "simulated_time" or "bytes". With `tensorboard`, each run's metrics are also written
    below that folder, as TensorBoard's events.
    """
    given = [sources] if isinstance(sources, Run | str | os.PathLike) else sources
    folders = [source.folder if isinstance(source, Run) else Path(source) for source in given]
    target = Path(output)
    is_page = target.suffix.lower() in (".html", ".htm")
    if not (is_page or target.suffix.lower() in SUFFIXES) or target.is_dir():
        raise InputError(
            f"{target}: a report is one file, whose name ends in .html, or for one chart in "
            f"{listing(SUFFIXES)}"
        )
    if is_page and (chart or against != "round"):
        raise InputError(
            f"{target}: the page has every chart; for one of them, name a file that ends in "
            f"{listing(SUFFIXES)}"
        )
    trials = find_trials(folders)
    logs = [(EventLog(Path(tensorboard) / trial.name), trial) for trial in trials] if tensorboard else []

    if is_page:
        page = render(listing((folder.resolve().name for folder in folders), most=3), gather(trials))
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            file.write(page.encode(errors="backslashreplace"))  # a folder's name need not be UTF-8
    else:
        write_chart(gather(trials), target, chart, against)
    for log, trial in logs:
        # Timed as if the run had just ended, for TensorBoard's relative time.
        when = time.time() - sum(line["seconds"] for line in trial.metrics)
        with closing(log):
            for line in trial.metrics:
                when += line["seconds"]
                log.write(line, when)
    return target
