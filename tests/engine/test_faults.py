"""A failure of ORT's is one message, which blames the data only if the data is at fault."""

import numpy as np
import onnx
import pytest

import fedort
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.engine.faults import EngineError, run_error
from fedort.store.bundle import EVAL_GRAPH, INDEX, PORTABLE_GRAPH, Bundle
from tests.support.bundles import write_model


def test_a_lack_of_memory_is_not_the_data_s_fault(tmp_path):
    text = "(int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }"
    predict = fedort.Predictor(write_model(tmp_path, text, {}))
    with pytest.raises(EngineError, match="ran out of memory"):
        predict(np.array([2**58]))  # more than any machine can address
    with pytest.raises(fedort.InputError, match="cannot run on this data"):
        predict(np.array([-1]))


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ("CUDA failure 2: out of memory ; GPU=0 ; hostname=a", "ran out of memory"),
        ("CUDNN failure 8: CUDNN_STATUS_EXECUTION_FAILED ; GPU=0", "failed: CUDNN failure 8: CUDNN_STATUS_"),
        ("CUDA error cudaErrorNoKernelImageForDevice:no kernel image", "failed: CUDA error cudaErrorNo"),
    ],
)
def test_nor_is_a_failure_of_the_gpu(said, words):
    error = run_error("ada.npz", RuntimeError(f"Non-zero status code returned. Status Message: {said}"))
    assert isinstance(error, EngineError)
    assert words in str(error)


def unloadable(source, folder, *graphs):
    """A sound bundle, but with an operator that this ORT lacks."""
    bundle = Bundle.open(source).copy_to(folder)
    for name in graphs:
        model = onnx.load(folder / name, load_external_data=False)
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Novel"
        (folder / name).write_bytes(model.SerializeToString())
    (folder / INDEX).unlink()
    return Bundle.seal(folder, bundle.index)


def test_a_worker_that_cannot_load_the_model_says_so(engine, small_bundle, experiment_file, cli, tmp_path):
    bundle = unloadable(small_bundle, tmp_path / "novel", PORTABLE_GRAPH)
    options = "--workers", 2, "--engine", engine, "--set", f"model.path={bundle.folder}"
    command = cli("simulate", experiment_file, "-o", tmp_path / "run", *options)
    command.fails("cannot load the model", "Novel", status=1)


def test_so_does_an_evaluator(small_bundle, tmp_path):
    with pytest.raises(EngineError, match=r"cannot load the model: .*Novel"):
        Evaluator(unloadable(small_bundle, tmp_path / "novel", EVAL_GRAPH), Compute())
