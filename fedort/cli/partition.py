"""`fedort partition`, which splits one source of data into a file for each client."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedort.cli import flags
from fedort.cli.commands import fedort
from fedort.cli.terminal import say
from fedort.core.text import aligned, escaped

if TYPE_CHECKING:
    from fedort.data.partition.site_files import PartitionSummary

_MOST_CLASSES = 20  # side by side


@fedort.command()
@click.argument("source", metavar="DATA|EXPERIMENT.toml")
@flags.output("FOLDER", "A new or empty folder, for a file for each client.")
@click.option("--clients", type=int, metavar="N", help="Default: 10.")
@click.option(
    "--by", metavar="KIND", help="iid (the default), dirichlet, shards, labels, quantity or column."
)
@click.option("--alpha", type=float, help="For dirichlet and quantity. Smaller is more uneven. Default: 0.5.")
@click.option("--per-client", type=int, metavar="N", help="For shards and labels. Default: 2.")
@click.option("--column", metavar="NAME", help="Make a client of each value in this column.")
@click.option("--target", metavar="NAME", help="The column of labels.")
@click.option("--seed", type=int, metavar="N", help="Default: 0.")
@flags.overrides
def partition(source: str, output: Path, overrides: dict[str, Any], **options: Any) -> None:
    """Split data among clients, as a simulation would."""
    from fedort.config.experiment import Experiment
    from fedort.data.partition.site_files import write_shares

    flags = {
        "seed": options["seed"],
        "data.clients": options["clients"],
        "data.target": options["target"],
        "data.partition.kind": options["by"] or (options["column"] and "column"),
    } | {f"data.partition.{key}": options[key] for key in ("alpha", "per_client", "column")}
    overrides = {key: value for key, value in flags.items() if value is not None} | overrides
    if source.lower().endswith(".toml"):
        experiment = Experiment.load(source, overrides)
    else:  # the split depends on neither the rounds nor the model
        table = {"rounds": 1, "model": {"name": "mlp"}, "data": {"train": source}}
        experiment = Experiment.from_dict(table).override(overrides)
    say(*_tabulate(write_shares(experiment.data, experiment.seed, output)))


def _tabulate(summary: "PartitionSummary") -> list[str]:
    classes, counts = summary.classes, summary.counts
    if len(classes) > _MOST_CLASSES:
        header = ["labels", "commonest", "its examples"]
        cells = {c: [sum(map(bool, n)), classes[n.index(max(n))], max(n)] for c, n in counts.items()}
    else:
        header, cells = classes, {client: [*row] for client, row in counts.items()}
    rows = [["client", "examples", *header]]
    rows += [[client, str(size), *map(str, cells[client])] for client, size in summary.sizes.items()]
    return aligned([list(map(escaped, row)) for row in rows], "<>" + ">" * len(header))
