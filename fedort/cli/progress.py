"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import fedort as api
from fedort.cli.scores import figure
from fedort.cli.terminal import has_room_for_a_bar, tell
from fedort.rounds.scores import SOURCES, is_score

Metrics = dict[str, Any]
_MOST_SHOWN = 8
_BY_INTEREST = ("test_accuracy", "test_loss", "holdout_accuracy", "holdout_loss")  # the bar has room for one


def scores(metrics: Metrics) -> str:
    """A round's main metrics, on one line."""
    shown = sorted(filter(is_score, metrics), key=lambda key: SOURCES.index(key.partition("_")[0]))
    keys = ["train_loss", *shown[:_MOST_SHOWN], "epsilon"]
    return "  ".join(
        f"{key} {figure(float(metrics[key]))}" for key in keys if isinstance(metrics.get(key), int | float)
    )


def round_line(metrics: Metrics, rounds: int) -> str:
    return f"round {metrics['round']}/{rounds}  {scores(metrics)}  {metrics['seconds']:.2f} s"


def summary(folder: Path, metrics: list[Metrics]) -> str:
    """The line that a command prints when its run ends."""
    return f"{folder}: round {len(metrics)}  {scores(metrics[-1])}"


@contextmanager
def watching(rounds: int, tensorboard: Path | None) -> Iterator[Callable[[Metrics], object]]:
    """Yield an `on_round` function that shows progress, and logs to TensorBoard if that is asked for."""
    with (
        api.tensorboard(tensorboard) if tensorboard else nullcontext() as log,
        round_progress(rounds) as show,
    ):
        yield lambda metrics: (log and log(metrics), show(metrics))


@contextmanager
def round_progress(rounds: int) -> Iterator[Callable[[Metrics], None]]:
    """Yield an `on_round` function that shows progress."""
    if not has_room_for_a_bar():
        yield lambda metrics: tell(round_line(metrics, rounds))
        return

    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("round"),
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=None),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    task = bar.add_task("", total=rounds)
    latest: Metrics = {}

    def advance(metrics: Metrics) -> None:
        if not latest:  # a resumed run starts part of the way along
            bar.reset(task, completed=metrics["round"] - 1)
            bar.start()
        latest.update(metrics)
        best = next((key for key in _BY_INTEREST if key in latest), "train_loss")
        brief = {key: latest.get(key) for key in ("train_loss", best, "epsilon")}
        bar.update(task, completed=metrics["round"], description=scores(brief))

    try:
        yield advance
    finally:
        if latest:
            bar.stop()
