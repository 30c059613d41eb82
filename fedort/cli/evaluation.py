"""`fedort evaluate` and `fedort predict`, which apply a trained model to data."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import fedort as api
from fedort.cli import flags
from fedort.cli.commands import fedort
from fedort.cli.scores import confusion_lines, table_by_name
from fedort.cli.terminal import say


def _model_and_data(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(
        [
            click.argument("model", type=flags.PATH, metavar="MODEL.onnx|RUN"),
            click.option(
                "--data", required=True, metavar="PATH", help="A file, or a folder of pictures or of sites."
            ),
            flags.round_choice,
            flags.client,
            flags.overrides,
            flags.device,
        ]
    ):
        command = option(command)
    return command


@fedort.command()
@_model_and_data
@click.option("--metrics", multiple=True, metavar="NAME,NAME", help="Default: all that suit the model.")
@click.option(
    "--loss", metavar="KIND", help="For an ONNX file that does not record it. Default: cross-entropy."
)
@click.option(
    "--predictions", type=flags.PATH, metavar="FILE.csv", help="Also write each example's prediction."
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures for programs.")
def evaluate(
    metrics: tuple[str, ...], loss: str | None, predictions: Path | None, as_json: bool, **options: Any
) -> None:
    """Score a trained model on labelled data."""
    names = [name.strip() for given in metrics for name in given.split(",") if name.strip()]
    keys = options.pop("overrides")
    figures = api.evaluate(
        **options, metrics=names or None, overrides=keys | ({"model.loss": loss} if loss else {})
    )
    if predictions:
        api.predict(**options, output=predictions, overrides=keys)
    if as_json:
        say(*json.dumps(figures, indent=2).splitlines())
    else:
        say(*table_by_name(figures, "all"), *confusion_lines(figures))


@fedort.command()
@_model_and_data
@flags.output("FILE.csv", "The file to write.")
def predict(**options: Any) -> None:
    """Write a trained model's predictions to a CSV file."""
    say(api.predict(**options))


@fedort.command()
@click.argument("model", type=flags.PATH, metavar="MODEL.onnx|RUN")
@click.argument("prompts", nargs=-1, required=True, metavar="PROMPT...")
@click.option("--tokens", type=click.IntRange(min=1), default=40, metavar="N", help="At most. Default: 40.")
@flags.round_choice
@flags.client
def generate(model: Path, prompts: tuple[str, ...], tokens: int, **options: Any) -> None:
    """Show what a language model writes. For a run, also what it wrote before training."""
    after = api.generate(model, prompts, tokens=tokens, **options)
    before = api.generate(model, prompts, tokens=tokens, round=0) if model.is_dir() else None
    for at, prompt in enumerate(prompts):
        say(
            prompt, *([f"  before: {before[at]}", f"  after:  {after[at]}"] if before else [f"  {after[at]}"])
        )
