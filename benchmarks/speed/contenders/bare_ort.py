"""FedAvg with ORT's own gradients and optimizer, and no framework. It sums in float32 and writes no files."""

import multiprocessing

import numpy as np
import onnx

from benchmarks.speed.contenders.job import EVALUATION_BATCH, Job
from benchmarks.speed.contenders.plain_onnx import plain_model
from fedort.engine.runtime import ort, session_options, training_module

api, artifacts = training_module("api"), training_module("artifacts")


def write_artifacts() -> None:
    model = plain_model(job.model)
    for tensor, values in zip(model.graph.initializer, job.initial_weights(), strict=True):
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    artifacts.generate_artifacts(
        model,
        [tensor.name for tensor in model.graph.initializer],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.SGD,
        additional_output_names=[model.graph.output[0].name],
    )
    step = onnx.load("optimizer_model.onnx")
    step.ir_version = 10  # onnx sets a newer version than ORT can read
    onnx.save(step, "optimizer_model.onnx")


def begin(weights: np.ndarray, training: bool) -> None:
    module.train(training)
    module.copy_buffer_to_parameters(ort.OrtValue.ortvalue_from_numpy(weights)._ortvalue, True)


def train(weights: np.ndarray, clients: np.ndarray) -> np.ndarray:
    total = np.zeros_like(weights)
    for client in clients:
        begin(weights, training=True)
        x, y = shards[client]
        order = np.random.permutation(len(y))
        for at in range(0, len(y), job.batch_size):
            rows = order[at : at + job.batch_size]
            module(x[rows], y[rows])
            sgd.step()
            module.lazy_reset_grad()
        total += module.get_contiguous_parameters(True).numpy()
    return total


def accuracy(weights: np.ndarray, part: int) -> float:
    begin(weights, training=False)
    x, y = tests[part]
    batches = (slice(at, at + EVALUATION_BATCH) for at in range(0, len(y), EVALUATION_BATCH))
    return np.mean(np.concatenate([module(x[rows], y[rows])[1].argmax(1) for rows in batches]) == y)


if __name__ == "__main__":
    job = Job.given()
    write_artifacts()
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, "eval_model.onnx", session_options=session_options(1))
    sgd = api.Optimizer("optimizer_model.onnx", module)
    sgd.set_learning_rate(job.lr)
    shards, tests = job.shares("train", job.clients), job.shares("test", job.processes)
    flat = module.get_contiguous_parameters(True).numpy().copy()
    with multiprocessing.get_context("fork").Pool(job.processes) as pool:  # workers inherit the state above
        for number in range(1, job.rounds + 1):
            parts = np.array_split(np.random.choice(job.clients, job.seats, replace=False), job.processes)
            flat = sum(pool.starmap(train, [(flat, part) for part in parts])) / job.seats
            scoring = [(flat, part) for part in range(job.processes)]
            job.announce(number, np.mean(pool.starmap(accuracy, scoring)) if job.evaluates(number) else None)
