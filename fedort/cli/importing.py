"""`fedort import`."""

from pathlib import Path
from typing import Any

import click

from fedort.cli import flags
from fedort.cli.commands import fedort
from fedort.cli.terminal import say

_TASKS = ["causal-lm", "classification", "token-classification", "image-classification"]


def _classes(context: object, option: object, text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    names = [str(at) for at in range(min(int(text), 10**5))] if text.isdecimal() else names
    if len(set(filter(None, names))) < max(2, len(names)):
        raise click.BadParameter("give their number, or two or more different names")
    return names


@fedort.command("import")
@click.argument("name", metavar="NAME_OR_FOLDER")
@click.option("--task", required=True, type=click.Choice(_TASKS), help="What the model is to learn.")
@flags.output("FOLDER", "A new folder, for the model and its experiment.")
@click.option(
    "--data", type=flags.PATH, help="A folder of sites, or a file to split. Default: a made-up sample."
)
@click.option(
    "--classes", metavar="N|NAME,NAME", callback=_classes, help="Default: the data's, or else the model's."
)
@click.option("--trust-remote-code", is_flag=True, help="Run the Python in the model's repository.")
@click.option("--allow-pickle", is_flag=True, help="Load weights that are not in safetensors.")
def import_(name: str, task: str, output: Path, **options: Any) -> None:
    """Make an experiment from a Hugging Face model."""
    from fedort.importing.import_model import import_model

    say(import_model(name, task, output, **options))
