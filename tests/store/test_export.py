import os
import shutil

import onnx
import pytest

import fedort
from tests.support import federation
from tests.support.federation import assert_same_weights, snapshot

SCORE = """
import sys, numpy, onnxruntime
data = numpy.load(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
(logits,) = session.run(["logits"], {"features": data["x"]})
print((logits.argmax(axis=1) == data["y"]).mean())
"""


def initializers(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def test_the_export_is_the_users_graph_and_reproduces_the_accuracy(cli, finished_run, small_model, tmp_path):
    path = tmp_path / "new" / "trained.onnx"
    assert cli("export", finished_run.folder, "-o", path).exits(0).stdout == f"{path}\n"
    accuracy = cli.python("-c", SCORE, path, finished_run.experiment["data"]["test"]).exits(0).stdout
    assert float(accuracy) == finished_run.metrics[-1]["test_accuracy"] > 0.7

    onnx.checker.check_model(path, full_check=True)
    assert_same_weights(initializers(path), finished_run.weights())
    original, exported = onnx.load(small_model), onnx.load(path)
    assert exported.opset_import == original.opset_import
    assert (exported.graph.input, exported.graph.output) == (original.graph.input, original.graph.output)
    assert [node.op_type for node in exported.graph.node] == ["Gemm", "Relu", "Gemm"]


def test_an_earlier_round_can_be_exported(cli, finished_run, simulate, tmp_path):
    path = tmp_path / "model.onnx"
    cli("export", finished_run.folder, "-o", path, "--round", 4).fails("round 4 is not kept", "1 to 3")
    assert not path.exists()
    cli("export", finished_run.folder, "-o", path, "--round", 1).exits(0)
    assert_same_weights(initializers(path), simulate({"rounds": 1}).weights())
    assert_same_weights(initializers(finished_run.export(path, round=0)), federation.initial_weights())


PIPE = pytest.param("pipe", marks=pytest.mark.posix("a named pipe"))


@pytest.mark.parametrize("name", ["bundle/model.onnx", "run.json", "metrics.jsonl", "rounds/a", ".", PIPE])
def test_an_export_replaces_only_an_ordinary_file_that_the_run_does_not_need(finished_run, tmp_path, name):
    run = fedort.Run(shutil.copytree(finished_run.folder, tmp_path / "run"))
    if name == "pipe":
        os.mkfifo(run.folder / "pipe")
    before = snapshot(tmp_path)
    with pytest.raises(fedort.InputError, match=r"would alter the run|name the \.onnx file"):
        run.export(run.folder / name)
    assert snapshot(tmp_path) == before
    assert run.export(run.folder / "model.onnx").is_file()
