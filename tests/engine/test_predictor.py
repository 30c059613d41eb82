import sys
import types

import numpy as np
import pytest

import fedort
from tests.support.bundles import BATCH, MODELS, randn, reference_output, write_model
from tests.support.engines import GPU


def test_it_converts_harmless_differences_and_takes_inputs_in_any_style(tmp_path):
    path, x = write_model(tmp_path), BATCH[0]
    predict, expected = fedort.Predictor(path), reference_output(path, x=x)
    for result in (predict(x), predict(x=x.astype(">f8")), predict({"x": x.tolist()})):
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_it_runs_any_round_of_a_run(tmp_path):
    np.savez(tmp_path / "data.npz", x=BATCH[0], y=BATCH[1])
    table = {"rounds": 2, "model": {"path": write_model(tmp_path)}, "local": {"lr": 0.5}}
    table["data"] = {"train": tmp_path / "data.npz", "clients": 2}
    run = fedort.simulate(fedort.Experiment.from_dict(table), tmp_path / "run", workers=1)
    for number, predict in ((2, fedort.Predictor(run)), (1, fedort.Predictor(run.folder, round=1))):
        w1, b1, w2, b2 = run.weights(number).values()
        np.testing.assert_allclose(predict(BATCH[0]), np.tanh(BATCH[0] @ w1.T + b1) @ w2.T + b2, atol=1e-5)


def test_several_outputs_come_back_by_name():
    results = fedort.Predictor(MODELS / "two_heads_op17" / "model.onnx")(randn(7, 8))
    assert {name: array.shape for name, array in results.items()} == {"output0": (7, 2), "output1": (7, 3)}


def test_a_fixed_batch_takes_any_number_of_examples(tmp_path):
    path = write_model(
        tmp_path, "(float[2, 4] x) => (float[2, 3] y) { y = MatMul(x, w) }", {"w": randn(4, 3)}
    )
    for count in (1, 2, 5):
        np.testing.assert_allclose(
            fedort.Predictor(path)(randn(count, 4)), randn(count, 4) @ randn(4, 3), atol=1e-6
        )


def test_a_dlpack_tensor_comes_back_as_its_own_kind(tmp_path, monkeypatch):
    class Tensor:
        """The least that an array library offers: the DLPack protocol, and `from_dlpack`."""

        __module__ = "arrays.tensor"

        def __init__(self, source):
            self.array = np.from_dlpack(source)
            self.__dlpack_device__ = self.array.__dlpack_device__

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    monkeypatch.setitem(sys.modules, "arrays", types.SimpleNamespace(from_dlpack=Tensor))
    path = write_model(tmp_path)
    result = fedort.Predictor(path)(Tensor(BATCH[0]))
    assert isinstance(result, Tensor)
    np.testing.assert_allclose(result.array, reference_output(path, x=BATCH[0]), atol=1e-6)


@pytest.mark.parametrize("provider", ["cuda:99", "gpu:99"])
def test_a_gpu_that_cannot_be_had_is_explained(provider, tmp_path):
    with pytest.raises(fedort.InputError, match=rf"^provider {provider}: .*(NVIDIA|the last GPU)"):
        fedort.Predictor(write_model(tmp_path), provider=provider)


@pytest.mark.gpu
def test_it_runs_on_a_gpu(tmp_path):
    path, x = write_model(tmp_path), BATCH[0]
    result = fedort.Predictor(path, provider=GPU)(x)
    np.testing.assert_allclose(result, reference_output(path, x=x), atol=1e-6)


def test_mistakes_are_named(tmp_path):
    path = write_model(tmp_path)
    with pytest.raises(fedort.InputError, match=r"has no tensorrt provider; the choices are .*cpu"):
        fedort.Predictor(path, provider="tensorrt")
    with pytest.raises(fedort.InputError, match=r"input x has shape \(8, 5\), and the model needs \(8, 4\)"):
        fedort.Predictor(path, provider="CPUExecutionProvider")(randn(8, 5))
    with pytest.raises(fedort.InputError, match="the model takes x"):
        fedort.Predictor(path)(BATCH[0], BATCH[0])
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(fedort.InputError, match="not an ONNX model"):
        fedort.Predictor(tmp_path / "text.onnx")


def test_a_bfloat16_tensor_is_widened(tmp_path):
    class Tensor:
        dtype = "torch.bfloat16"

        def __dlpack__(self, **options):
            raise RuntimeError("NumPy takes no such dtype")

        def float(self):
            return BATCH[0]

    predict = fedort.Predictor(write_model(tmp_path))
    np.testing.assert_array_equal(predict(Tensor()), predict(BATCH[0]))
