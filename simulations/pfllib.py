"""PFLlib's Fashion-MNIST benchmark for FedAvg, Ditto and FedPer, under both of its label skews.

Run it again with more --rounds, and it goes on from where it was.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

import fedort
from fedort.data.formats.fashion_mnist import read_fashion_mnist

CLIENTS = 20
STRATEGIES = {"FedAvg": {}, "Ditto": {"name": "ditto", "mu": 0.1}, "FedPer": {"personal": "head.*"}}
PARTITIONS = {
    "two-classes": {"kind": "column", "column": "client"},
    "dirichlet": {"kind": "dirichlet", "alpha": 0.1, "balance": True, "min_size": 40},
}
PUBLISHED = {"FedAvg": (80.41, 85.85), "Ditto": (99.44, 97.47), "FedPer": (99.47, 97.44)}
LAYERS = {"conv1": (32, 1, 5, 5), "conv2": (64, 32, 5, 5), "fc": (512, 1024), "head": (10, 512)}
CNN = """<ir_version: 8, opset_import: ["" : 17]>
cnn (float[batch, 1, 28, 28] x) => (float[batch, 10] logits) {
    c1 = Conv(x, "conv1.weight", "conv1.bias")
    r1 = Relu(c1)
    p1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
    c2 = Conv(p1, "conv2.weight", "conv2.bias")
    r2 = Relu(c2)
    p2 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r2)
    flat = Flatten(p2)
    hidden = Gemm<transB = 1>(flat, "fc.weight", "fc.bias")
    features = Relu(hidden)
    logits = Gemm<transB = 1>(features, "head.weight", "head.bias")
}"""


def cnn(random: np.random.Generator) -> onnx.ModelProto:
    """The built-in `cnn` without its padding, started as PyTorch's layers are."""
    model = onnx.parser.parse_model(CNN)
    for layer, shape in LAYERS.items():
        bound = np.prod(shape[1:]) ** -0.5
        for part, sizes in ("weight", shape), ("bias", shape[:1]):
            values = random.uniform(-bound, bound, sizes).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{layer}.{part}"))
    return model


def two_classes_each(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each example's client. Four share each pair of classes: three get up to a quarter, and one the rest."""
    clients = np.empty(len(labels), int)
    for label in range(10):
        (places,) = np.nonzero(labels == label)
        ends = np.cumsum(random.integers(len(places) // 40, len(places) // 4, 3))
        clients[places] = label // 2 * 4 + np.searchsorted(ends, np.arange(len(places)), "right")
    return clients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--examples", type=int, default=70_000, help="fewer make a quick trial")
    options = parser.parse_args()

    random = np.random.default_rng(options.seed)
    splits = read_fashion_mnist("train", None), read_fashion_mnist("test", None)
    data = {name: np.concatenate([split[name] for split in splits])[: options.examples] for name in "xy"}
    model, data["client"] = cnn(random), two_classes_each(data["y"], random)

    print(f"| Best of {options.rounds} rounds | Two classes | Published | Dirichlet 0.1 | Published |")
    print("|---" * 5 + "|")
    for name, strategy in STRATEGIES.items():
        cells = []
        for (skew, partition), published in zip(PARTITIONS.items(), PUBLISHED[name], strict=True):
            experiment = {
                "rounds": options.rounds,
                "seed": options.seed,
                "keep_rounds": 2,
                "data": {
                    "clients": CLIENTS,
                    "partition": partition,
                    "holdout": 0.25,
                    "mean": 0.5,
                    "std": 0.5,
                },
                "local": {"batch_size": 10, "lr": 0.005},
                "strategy": strategy,
            }
            run = fedort.simulate(experiment, options.output / f"{name}-{skew}", model=model, data=data)
            cells += [100 * max(line["holdout_accuracy"] for line in run.metrics), published]
        print(f"| {name} |", " | ".join(f"{cell:.2f}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
