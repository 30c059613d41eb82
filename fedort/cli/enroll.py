"""`fedort enroll`, which issues and revokes credentials."""

from pathlib import Path
from typing import Any

import click

from fedort.cli import flags
from fedort.cli.commands import fedort
from fedort.cli.terminal import say


@fedort.command()
@click.argument("devices", nargs=-1, metavar="[DEVICE]...")
@click.option("-o", "--output", type=flags.PATH, metavar="FOLDER", default="credentials", show_default=True)
@click.option("--host", "hosts", multiple=True, metavar="NAME", help="A name or address that devices dial.")
@click.option(
    "--invite", metavar="URL", help="Print one-use links to the server's web port, in place of files."
)
@click.option("--invitation-days", type=click.FloatRange(0, 365, min_open=True), default=7, metavar="N",
              help="For how long a link can be used. Default: 7.")  # fmt: skip
@click.option("--revoke", multiple=True, metavar="DEVICE", help="Shut a device out, with no restart.")
@click.option("--renew", is_flag=True, help="Issue anew: the devices named, or with none, the server.")
@click.option("--days", type=click.IntRange(1, 7000), default=730, show_default=True, metavar="N")
@click.option(
    "--ca", type=flags.PATH, metavar="FILE", help="Your own authority's certificate, and any above it."
)
@click.option("--ca-key", type=flags.PATH, metavar="FILE", help="Its private key.")
def enroll(devices: tuple[str, ...], output: Path, **options: Any) -> None:
    """Make the server's and the devices' credentials, or revoke one."""
    from fedort.enrollment.enroll import enroll as issue

    for line in issue(output, devices, **options):
        say(line)
