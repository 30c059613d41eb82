"""The options that several commands share."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from fedort.cli.terminal import keep_a_log
from fedort.core.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
ENGINES = click.Choice(["auto", "training", "portable"])


def parse_value(text: str) -> Any:
    """Parse a setting's value from the command line. It is TOML, or else plain text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # a bare word, a path, or a number such as .5
        return float(text) if text.strip().replace(".", "", 1).isdecimal() else text.strip()


def _overrides(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    parsed = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--set {pair}: write KEY=VALUE, such as local.lr=0.1")
        parsed[key.strip()] = parse_value(text)
    return parsed


def output(metavar: str, help: str) -> Callable[[F], F]:
    """The required -o option."""
    return click.option("-o", "--output", type=PATH, metavar=metavar, required=True, help=help)


def _round(_: click.Context, __: click.Parameter, number: str | None) -> int | str | None:
    if not (number is None or number == "best" or number.isdecimal()):
        raise InputError(f"--round {number}: give a round's number, or best")
    return int(number) if number and number.isdecimal() else number


round_choice = click.option("--round", metavar="N|best", callback=_round, help="Default: the last.")
client = click.option("--client", metavar="ID", help="Take this simulated client's personal parameters.")
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", callback=_overrides,
    help="Override a key of the experiment, such as local.lr=0.1.",
)  # fmt: skip
engine = click.option(
    "--engine", type=ENGINES, default="auto",
    help="What runs the training step. Default: training where it is installed, and else portable.",
)  # fmt: skip
device = click.option(
    "--device",
    metavar="cpu|cuda[:N]|webgpu[:N]|auto",
    default="cpu",
    help="Default: cpu. auto takes a GPU that works.",
)
insecure = click.option(
    "--insecure", is_flag=True, help="Allow an address beyond loopback without TLS, open to anyone."
)
credential = click.option(
    "--credential", type=PATH, metavar="FILE.pem", help="From fedort enroll. It turns TLS on."
)
log_format = click.option(
    "--log-format", type=click.Choice(["text", "json", "plain"]), default="text", expose_value=False,
    callback=lambda _, __, form: keep_a_log(form), help="Default: text. plain leaves out the time.",
)  # fmt: skip
tensorboard = click.option(
    "--tensorboard", type=PATH, metavar="DIR", help="Also log the metrics there, for TensorBoard."
)
workers = click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="Default: one for each core."
)
backend = click.option(
    "--backend", type=click.Choice(["processes", "ray"]), default="processes", help="What runs the clients."
)
address = click.option("--address", metavar="HOST:PORT", help="A Ray cluster. Default: start one here.")
