"""The `fedort` group and its main commands. Each imports what it needs late, so that start-up stays quick."""

import json
from pathlib import Path
from typing import Any

import click

import fedort as api
from fedort.cli import flags
from fedort.cli.progress import round_line, round_progress, summary, watching
from fedort.cli.scores import baseline_table, client_tables
from fedort.cli.terminal import say, tell


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedort", message="fedort %(version)s")
def fedort() -> None:
    """Federated learning for any ONNX model. Start with: fedort demo"""


@fedort.command()
@click.option("-o", "--output", type=flags.PATH, metavar="FOLDER", default="fedort-demo", show_default=True)
@click.option(
    "--web", metavar="HOST:PORT", help="Serve a page there, and wait for a browser to be one client."
)
@flags.insecure
def demo(output: Path, web: str | None, insecure: bool) -> None:
    """Federate handwritten digits, with a real server and clients."""
    from fedort.demo.demo import ROUNDS, run_demo

    with round_progress(ROUNDS) as on_round:
        run, model = run_demo(output, on_round, web, insecure, lambda url: say(f"Open {url} and press Join"))
    say(f"Test accuracy: {run.metrics[-1]['test_accuracy']:.1%}", f"Exported model: {model}")


@fedort.command()
@click.argument("source", type=flags.PATH, metavar="MODEL.onnx|EXPERIMENT.toml")
@flags.output("BUNDLE", "The folder to write.")
@click.option(
    "--loss",
    metavar="KIND",
    help="cross-entropy (the default), mse, l1, huber, bce, focal, dice, cox, next-token or LOSS.onnx.",
)
@click.option("--train", multiple=True, metavar="GLOB", help="Train only these initializers.")
@click.option("--freeze", multiple=True, metavar="GLOB", help="Leave these initializers as they are.")
def prepare(source: Path, output: Path, loss: str | None, train: tuple[str], freeze: tuple[str]) -> None:
    """Turn a model into a bundle that is checked and ready to train."""
    from fedort.cli.inspection import bundle_summary

    say(bundle_summary(api.prepare(source, output, loss=loss, train=train or None, freeze=freeze or None)))


@fedort.command()
@click.argument("experiment", type=flags.PATH, metavar="EXPERIMENT.toml")
@flags.output("RUN", "The run's folder. If it holds a run, that is resumed.")
@flags.overrides
@flags.workers
@flags.backend
@flags.address
@flags.tensorboard
@flags.engine
@flags.device
@click.option("--eager", is_flag=True, help="Run the algorithm's Python on NumPy's arrays here, to debug it.")
@click.option("--lockstep/--no-lockstep", default=True,
              help="Train small clients together where that is quicker. It rounds differently.")  # fmt: skip
@click.option(
    "--baselines", is_flag=True, help="Then also train on all the data pooled, and at each site alone."
)
def simulate(
    experiment: Path, output: Path, overrides: dict[str, Any], tensorboard: Path | None, **options: Any
) -> None:
    """Run an experiment with simulated clients."""
    settings = api.Experiment.load(experiment, overrides)
    with watching(settings.rounds, tensorboard) as on_round:
        run = api.simulate(settings, output, on_round=on_round, **options)
    _conclude(run)


@fedort.command()
@click.argument("experiment", type=flags.PATH, metavar="EXPERIMENT.toml", required=False)
@flags.output("RUN", "The run's folder. If it holds a run, that is resumed.")
@click.option("--queue", is_flag=True, help="In place of one experiment, run the jobs in -o. See fedort job.")
@click.option("--listen", required=True, metavar="HOST:PORT", help="Port 0 takes a free one.")
@click.option("--status", metavar="[HOST:]PORT|off", default="0",
              help="The status page and metrics. Default: a free port on loopback.")  # fmt: skip
@click.option(
    "--web", metavar="HOST:PORT", help="Also serve browsers and invited devices, and a page to join by."
)
@click.option("--web-origin", "web_origins", multiple=True, metavar="URL",
              help="Another origin whose pages may call: your own application's, or a proxy's.")  # fmt: skip
@click.option("--web-certificate", type=flags.PATH, metavar="FILE.pem",
              help="A key and a certificate that browsers trust.")  # fmt: skip
@flags.overrides
@flags.credential
@flags.insecure
@flags.tensorboard
@click.option("--engine", type=flags.ENGINES, default="auto",
              help="Refuse a model that devices with this engine could not train.")  # fmt: skip
@flags.log_format
def server(
    experiment: Path | None,
    output: Path,
    queue: bool,
    overrides: dict[str, Any],
    tensorboard: Path | None,
    **options: Any,
) -> None:
    """Run an experiment with real clients, or a queue of them."""
    if queue:
        if experiment or overrides or tensorboard or options.pop("engine") != "auto":
            raise click.UsageError(
                "--queue takes no experiment, --set, --engine or --tensorboard; see fedort job submit"
            )
        _serve_queue(output, **options)
        return
    if experiment is None:
        raise click.UsageError("Missing argument 'EXPERIMENT.toml'. For a queue of them, pass --queue.")
    settings = api.Experiment.load(experiment, overrides)
    with watching(settings.rounds, tensorboard) as on_round:
        run = api.Server(settings, output, on_round=on_round, **options).run()
    _conclude(run)


def _serve_queue(folder: Path, **options: Any) -> None:
    from fedort.server.host import Host
    from fedort.server.queue_server import QueueServer
    from fedort.store.queue import Queue

    host = Host(**options)
    QueueServer(
        Queue(folder, create=True),
        host,
        lambda job, line: tell(f"{job.name}: {round_line(line, job.rounds)}"),
    ).run()


def _conclude(run: "api.Run") -> None:
    """The last line stays the only one on stdout, unless baselines were asked for."""
    metrics = run.metrics
    if lines := client_tables(metrics[-1]):
        tell(*lines)
    say(*baseline_table(run.baselines, metrics[-1]), summary(run.folder, metrics))


@fedort.command()
@click.option(
    "--server", required=True, metavar="HOST:PORT|LINK", help="Its address, or an invitation's link."
)
@click.option(
    "--data", required=True, type=flags.PATH, help="This client's file, or folder of pictures or arrays."
)
@click.option(
    "--test", type=flags.PATH, help="This client's own test data, for an experiment with data.site_test."
)
@click.option(
    "--encoding", metavar="NAME", help="Such as gbk. This and the next five replace the experiment's keys."
)
@click.option("--separator", metavar=",|;|tab|space", help="Between a text table's cells.")
@click.option("--decimal", metavar=".|,", help="A table's decimal mark.")
@click.option("--sheet", metavar="NAME", help="Of a workbook.")
@click.option("--header", metavar="true|false|ROW", help="Whether the table has a header, or in which row.",
              callback=lambda _, __, text: text and flags.parse_value(text.lower()))  # fmt: skip
@click.option("--columns", metavar="A,B,C", help="The columns' names, in order.",
              callback=lambda _, __, text: text and text.split(","))  # fmt: skip
@click.option(
    "--check", is_flag=True, help="Only test the data against the server's model, and say what was read."
)
@click.option("--id", metavar="NAME", help="Default: the data file's name, without its suffix.")
@click.option(
    "--state-dir", type=flags.PATH, metavar="DIR", help="Keeps the bundle and any state between starts."
)
@click.option(
    "--threads", type=click.IntRange(min=0), metavar="N", default=1, help="Default: 1. 0 means all cores."
)
@click.option("--model", type=flags.PATH, metavar="FILE.onnx", help="Keep the newest global model there.")
@click.option("--wait", type=click.FloatRange(min=0), metavar="SECONDS",
              help="To keep trying the server. Default: 300, then a day; no limit with --stay.")  # fmt: skip
@click.option("--max-bytes", type=click.IntRange(min=1), metavar="N", default=2**32,
              help="The largest model to accept. Default: 4 GiB.")  # fmt: skip
@click.option("--secure-only", is_flag=True, help="Refuse to send anything without secure aggregation.")
@click.option("--min-cohort", type=click.IntRange(min=2), metavar="N",
              help="Join no secure sum of fewer clients. Implies --secure-only.")  # fmt: skip
@click.option("--stay", is_flag=True, help="Take part in one run after another, until stopped.")
@click.option("--approve", is_flag=True, help="Read no data for a job until fedort approve allows it.")
@click.option("--max-epsilon", type=float, metavar="EPSILON",
              help="Decline a run without differential privacy, or with more ε than this.")  # fmt: skip
@click.option("--max-delta", type=float, metavar="DELTA", default=1e-5, help="Its δ. Default: 1e-5.")
@click.option("--local-noise", is_flag=True, help="Require that this device adds the noise, and counts ε.")
@click.option("--budget", type=float, metavar="EPSILON",
              help="Require DP-SGD, and spend no more on an example in all runs together.")  # fmt: skip
@click.option("--proxy", metavar="http://HOST:PORT", help="An HTTP proxy. Default: $https_proxy.")
@flags.log_format
@flags.credential
@flags.insecure
@flags.engine
@flags.device
def client(server: str, data: Path, check: bool, **options: Any) -> None:
    """Train a server's model on local data."""
    device = api.Client(server, data, **options)
    if check:
        say(*device.check().splitlines())
    else:
        device.run()


@fedort.command()
@click.argument("run", type=flags.PATH)
@flags.output("PATH", "The .onnx file, or for the other formats the folder, to write.")
@click.option("--format", type=click.Choice(["onnx", "safetensors", "peft"]), default="onnx",
              help="Your own graph, a model for transformers, or a LoRA adapter.")  # fmt: skip
@flags.round_choice
@flags.client
def export(run: Path, output: Path, round: Any, **options: Any) -> None:
    """Write a run's weights into your own ONNX graph, or for Hugging Face's libraries."""
    say(api.Run(run).export(output, round, **options))


@fedort.command()
@click.argument("folder", type=flags.PATH, metavar="BUNDLE|RUN|STATE|EXPERIMENT.toml")
@flags.overrides
@click.option("--json", "as_json", is_flag=True, help="Print everything, for programs.")
def inspect(folder: Path, overrides: dict[str, Any], as_json: bool) -> None:
    """Show what a bundle or a run holds, what a client has taken part in, or an experiment's privacy."""
    from fedort.cli.inspection import facts_of, show

    facts = facts_of(folder, overrides)
    if as_json:
        say(*json.dumps(facts, indent=2).splitlines())
    else:
        show(facts)
