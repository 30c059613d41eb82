"""A Flower app whose clients train with ONNX Runtime."""

from pathlib import Path

from flwr.app import Context

import fedort


def experiment(context: Context) -> fedort.Experiment:
    if own := context.run_config["experiment"]:
        return fedort.Experiment.load(own)
    nodes = context.node_config.get("num-partitions")
    return fedort.Experiment.load(Path(__file__).with_name("experiment.toml"), {"data.clients": nodes})
