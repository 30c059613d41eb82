"""A small model and its clients, and the same federation written out in NumPy."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FEATURES, HIDDEN, CLASSES = 6, 8, 3
CLIENT_SIZES = {"ada": 37, "bob": 11, "cyd": 60}
ENDLESS = 10**9  # rounds, for a run that a test will interrupt

EXPERIMENT = """\
rounds = 3
seed = 7

[model]
path = {bundle}

[data]
train = "clients"
test = "test.npz"

[local]
epochs = 2
batch_size = 8
lr = 0.1
"""


def initial_weights():
    random = np.random.default_rng(0)
    shapes = {"w1": (FEATURES, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def write_model(path, weights=None):
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["features", "w1", "b1"], ["linear"]),
            helper.make_node("Relu", ["linear"], ["hidden"]),
            helper.make_node("Gemm", ["hidden", "w2", "b2"], ["logits"]),
        ],
        "classifier",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", FEATURES])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])],
        [numpy_helper.from_array(value, name) for name, value in (weights or initial_weights()).items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def write_model_with_table(path, seed=0):
    """Adds a frozen table, which every session keeps mapped. Returns the overrides that train it."""
    model = onnx.load(write_model(path))
    table = np.random.default_rng(seed).normal(size=(20_000, CLASSES)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    model.graph.node[-1].output[0] = "scores"
    model.graph.node.extend(
        [
            helper.make_node("ArgMax", ["features"], ["row"], axis=1, keepdims=0),
            helper.make_node("Gather", ["table", "row"], ["offsets"]),
            helper.make_node("Add", ["scores", "offsets"], ["logits"]),
        ]
    )
    onnx.save(model, path)
    return {"model.path": path.name, "model.freeze": ["table"]}


def examples(count, seed, features=FEATURES):
    x = np.random.default_rng(seed).normal(size=(count, features)).astype(np.float32)
    return x, x[:, :CLASSES].argmax(axis=1)


def client_data():
    return {name: examples(size, seed=size) for name, size in CLIENT_SIZES.items()}


def central_data():
    return examples(300, seed=1)


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=data[0], y=data[1])
    return path


def lay_out(folder, bundle):
    """Write an experiment file with its data, and return the file."""
    for name, data in client_data().items():
        save(folder / "clients" / f"{name}.npz", data)
    save(folder / "test.npz", central_data())
    save(folder / "pooled.npz", examples(400, seed=2))
    (folder / "experiment.toml").write_text(EXPERIMENT.format(bundle=json.dumps(str(bundle))))
    return folder / "experiment.toml"


def forward(weights, x):
    hidden = np.maximum(x.astype(float) @ weights["w1"] + weights["b1"], 0)
    logits = hidden @ weights["w2"] + weights["b2"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def loss_and_accuracy(weights, x, y):
    probabilities = forward(weights, x)[1]
    return -np.log(probabilities[np.arange(len(y)), y]).mean(), (probabilities.argmax(axis=1) == y).mean()


def gradients(weights, x, y):
    hidden, probabilities = forward(weights, x)
    outer = (probabilities - np.eye(CLASSES)[y]) / len(y)
    inner = outer @ weights["w2"].T * (hidden > 0)
    return {"w1": x.T @ inner, "b1": inner.sum(axis=0), "w2": hidden.T @ outer, "b2": outer.sum(axis=0)}


def numpy_fedavg(data, cohorts, epochs=2, lr=0.1, server_lr=1.0):
    """Full-batch FedAvg in float64: the weights and the training loss of each round."""
    weights, history = {name: value.astype(float) for name, value in initial_weights().items()}, []
    for cohort in cohorts:
        total = sum(len(data[client][1]) for client in cohort)
        mean, loss = dict.fromkeys(weights, 0.0), 0.0
        for x, y in (data[client] for client in cohort):
            local = weights
            for _ in range(epochs):
                loss += loss_and_accuracy(local, x, y)[0] * len(y) / total / epochs
                local = {name: local[name] - lr * slope for name, slope in gradients(local, x, y).items()}
            mean = {name: mean[name] + local[name] * len(y) / total for name in mean}
        weights = {name: value + server_lr * (mean[name] - value) for name, value in weights.items()}
        history.append((weights, loss))
    return history


def assert_same_weights(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, equal_nan=False, err_msg=name)


def untimed(metrics):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in metrics]


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
