"""`fedort sweep` and `fedort report`, which compare experiments."""

import tomllib
from pathlib import Path
from typing import Any

import click

import fedort as api
from fedort.cli import flags
from fedort.cli.commands import fedort
from fedort.cli.progress import round_progress
from fedort.cli.terminal import say
from fedort.core.errors import InputError


def _grid(_: click.Context, __: click.Parameter, axes: tuple[str, ...]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for axis in axes:
        key, equals, text = (part.strip() for part in axis.partition("="))
        if not (key and equals):
            raise InputError(f"--grid {axis}: write KEY=V1,V2, such as local.lr=0.01,0.1")
        grid.setdefault(key, []).extend(map(flags.parse_value, _split(text, axis)))
    return grid


def _split(text: str, axis: str) -> list[str]:
    """Split a grid's values at the commas that are outside any list, table or quotes."""
    words, held = [], []
    for piece in text.split(","):
        held.append(piece)
        word = ",".join(held).strip()
        if not word:
            raise InputError(f'--grid {axis}: a value is missing; to unset the key, write ""')
        if word[0] not in "[{\"'" or _is_toml(word):
            words.append(word)
            held = []
    if held:
        raise InputError(f"--grid {axis}: {word} is not a TOML value; text inside it needs quotes")
    return words


def _is_toml(text: str) -> bool:
    try:
        return bool(tomllib.loads(f"value = {text}"))
    except (tomllib.TOMLDecodeError, RecursionError):
        return False


def _seeds(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not all(word.strip().isdecimal() for word in text.split(",")):
        raise InputError(f"--seeds {text}: write whole numbers from 0 up, such as 0,1,2")
    return None if text is None else [int(word) for word in text.split(",")]


@fedort.command()
@click.argument("experiment", type=flags.PATH, metavar="EXPERIMENT.toml")
@flags.output("FOLDER", "The sweep's folder. The runs that it holds are reused or resumed.")
@click.option("--grid", multiple=True, metavar="KEY=V1,V2", callback=_grid,
              help="Values to try, such as local.lr=0.01,0.1. Repeat it for more keys.")  # fmt: skip
@click.option("--seeds", metavar="0,1,2", callback=_seeds, help="Default: the experiment's own seed.")
@flags.overrides
@flags.workers
@flags.backend
@flags.address
@flags.tensorboard
@flags.engine
@flags.device
def sweep(experiment: Path, output: Path, **options: Any) -> None:
    """Simulate an experiment over a grid of settings and seeds."""
    results = api.sweep(experiment, output, watch=lambda run, _: round_progress(run.rounds), **options)
    say(*str(results).splitlines())


@fedort.command()
@click.argument("sources", type=flags.PATH, metavar="RUN|SWEEP...", nargs=-1, required=True)
@flags.output("REPORT.html", "The file to write. One that ends in .svg, .png, .pdf or .csv holds one chart.")
@click.option("--chart", metavar="METRIC", help="For such a file. Default: the first, or for .csv all.")
@click.option("--against", type=click.Choice(["round", "seconds", "simulated_time", "bytes"]),
              default="round", help="That chart's other axis.")  # fmt: skip
@flags.tensorboard
def report(sources: tuple[Path, ...], output: Path, **options: Any) -> None:
    """Compare runs in one HTML file, or save one of its charts."""
    say(api.report(sources, output, **options))
