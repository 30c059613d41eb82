"""What cannot be trained is refused by name, and leaves nothing behind."""

import os
import signal
import threading

import numpy as np
import onnx
import psutil
import pytest

import fedort
from tests.support.bundles import BATCH, MODELS, TWO_LAYER_WEIGHTS, prepared, randn, roles, write_model

QUANTIZED = """(float[n, 4] x) => (float[n, 3] y) {
    w = DequantizeLinear(codes, step) h = MatMul(x, w) y = Add(h, bias)
}"""
QUANTIZED_WEIGHTS = {"codes": np.ones((4, 3), np.int8), "step": np.float32(0.1), "bias": randn(3)}
DETERMINANT = """(float[n, 3, 2, 2] x) => (float[n, 3] y) {
    a = MatMul(x, first) [det] d = Det(a) y = MatMul(d, last)
}"""


def test_a_quantized_model_is_refused_unless_only_later_weights_train(tmp_path):
    path = write_model(tmp_path, QUANTIZED, QUANTIZED_WEIGHTS)
    with pytest.raises(
        fedort.InputError, match=r"\(DequantizeLinear\): the model is quantized. Train the float"
    ):
        prepared(tmp_path, path)
    assert roles(prepared(tmp_path, path, train="bias"))["bias"] == "weight"


def test_an_operator_needs_a_gradient_only_after_a_weight_that_trains(tmp_path):
    path = write_model(tmp_path, DETERMINANT, {"first": randn(2, 2), "last": randn(3, 3)})
    with pytest.raises(
        fedort.InputError, match=r"node det \(Det\): fedort has no gradient .* freeze every weight"
    ):
        prepared(tmp_path, path)
    assert roles(prepared(tmp_path, path, freeze="first"))["last"] == "weight"


def test_an_unknown_operator_matters_only_where_the_loss_needs_it(tmp_path):
    text = "(float[n, 4] x) => (float[n, 3] y, float[n, 3] z) { y = MatMul(x, w) [odd] z = acme.Odd(y) }"
    path = write_model(tmp_path, text, {"w": randn(4, 3)}, domains=', "acme" : 1')
    with pytest.raises(
        fedort.InputError, match=r"node odd \(acme.Odd\): ONNX Runtime \S+ does not support it"
    ):
        prepared(tmp_path, path, loss={"output": "z"})
    assert roles(prepared(tmp_path, path, loss={"output": "y"})) == {"w": "weight"}


def test_a_policy_network_trains_through_its_noise(tmp_path):
    text = """(float[n, 4] obs) => (float[n, 2] action) {
        mean = Gemm(obs, w, b) noise = RandomNormalLike(mean) sigma = Exp(log_sigma)
        spread = Mul(noise, sigma) action = Add(mean, spread)
    }"""
    weights = {"w": randn(4, 2), "b": randn(2), "log_sigma": np.zeros((1, 2), np.float32)}
    trainer = fedort.Trainer(prepared(tmp_path, write_model(tmp_path, text, weights), loss="mse"), lr=0.2)
    obs = randn(256, 4)
    trainer.fit((obs, obs[:, :2]), epochs=30)
    np.testing.assert_allclose(trainer.weights["w"], np.eye(4, 2), atol=0.05)
    assert (trainer.weights["log_sigma"] < -2).all()


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.99, 0.9999])
def test_a_truncated_model_is_refused(tmp_path, keep):
    content = (MODELS / "lenet_op9" / "model.onnx").read_bytes()
    (path := tmp_path / "cut.onnx").write_bytes(content[: int(keep * len(content))])
    with pytest.raises(
        fedort.InputError, match=r"cut\.onnx: not an ONNX model, or a (damaged|truncated) one"
    ):
        prepared(tmp_path, path)


def shorten_tensor(graph):
    graph.initializer[0].raw_data = graph.initializer[0].raw_data[:-4]


def misname_input(graph):
    graph.node[1].input[0] = "nowhere"


def poison_weight(graph):
    graph.initializer[1].raw_data = np.full(5, np.nan, np.float32).tobytes()


def misshape_weight(graph):
    graph.initializer[2].dims[:] = [5, 3]


def close_loop(graph):
    graph.node[0].input[0] = "h"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shorten_tensor, "tensor fc1.weight is damaged"),
        (misname_input, "it reads nowhere, which nothing defines"),
        (poison_weight, "initializer fc1.bias holds NaN"),
        (misshape_weight, r"\(Gemm\): it fails on sample input"),
        (close_loop, "cycle"),
    ],
)
def test_a_damaged_model_is_refused_and_nothing_is_written(tmp_path, monkeypatch, damage, message):
    model = onnx.load(path := write_model(tmp_path))
    damage(model.graph)
    onnx.save(model, path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fedort.InputError, match=f"{path.name}: .*{message}"):
        fedort.prepare(path, tmp_path / "new" / "bundle")
    assert list(tmp_path.iterdir()) == [path]


def with_external_data(folder, location):
    (folder / "home").mkdir()
    path = folder / "home" / "model.onnx"
    onnx.save(
        onnx.load(write_model(folder)), path, save_as_external_data=True, location="w.bin", size_threshold=0
    )
    (folder / "outside.bin").write_bytes((folder / "home" / "w.bin").read_bytes())
    if location == "link.bin":
        (folder / "home" / "link.bin").symlink_to(folder / "outside.bin")
    (folder / "home" / "short.bin").write_bytes(bytes(90))
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(folder=folder)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.posix("symbolic links")
def test_external_data_is_read_in_even_through_a_download_cache_s_links(tmp_path):
    path = with_external_data(tmp_path, "w.bin")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    for model in (path, tmp_path / "snapshot" / "model.onnx"):
        trainer = fedort.Trainer(prepared(tmp_path, model))
        np.testing.assert_array_equal(trainer.weights["fc2.weight"], TWO_LAYER_WEIGHTS["fc2.weight"])


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../outside.bin", "lies outside"),
        ("{folder}/outside.bin", "lies outside"),
        pytest.param("link.bin", "lies outside", marks=pytest.mark.posix("symbolic links")),
        ("absent.bin", "is missing"),
        ("short.bin", "is too short"),
    ],
)
def test_external_data_that_is_not_the_model_s_is_refused(tmp_path, location, message):
    with pytest.raises(fedort.InputError, match=f"the external data of fc.*{message}"):
        prepared(tmp_path, with_external_data(tmp_path, location))


def test_prepare_replaces_a_bundle_only_with_a_whole_one_and_nothing_else(tmp_path):
    path, bundle = write_model(tmp_path), tmp_path / "bundle"
    fedort.prepare(path, bundle, freeze="fc1.*")
    with pytest.raises(fedort.InputError, match="matches no"):
        fedort.prepare(path, bundle, freeze="typo")
    assert len(fedort.Trainer(bundle).weights) == 2
    assert len(fedort.Trainer(fedort.prepare(path, bundle)).weights) == 4
    (bundle / "notes.txt").write_text("mine")
    with pytest.raises(fedort.InputError, match="name another folder"):
        fedort.prepare(path, bundle)


def test_preparing_twice_gives_the_same_bundle(tmp_path):
    path = MODELS / "transformer_op20" / "model.onnx"
    first, second = (fedort.prepare(path, tmp_path / name) / "bundle.json" for name in "ab")
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.posix("a named pipe, and SIGSEGV")
def test_a_crash_while_preparing_becomes_a_refusal(tmp_path):
    """The model is a pipe, so the child waits in the middle of its work until it is killed."""
    os.mkfifo(path := tmp_path / "model.onnx")

    def crash():
        with path.open("wb"):
            (child,) = [p for p in psutil.Process().children() if "fedort.preparation.child" in p.cmdline()]
            child.send_signal(signal.SIGSEGV)

    threading.Thread(target=crash, daemon=True).start()
    with pytest.raises(fedort.InputError, match="ended by SIGSEGV while reading the model"):
        fedort.prepare(path, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_bundle_is_refused(tmp_path):
    bundle = prepared(tmp_path)
    assert fedort.Trainer(bundle).step(BATCH) > 0
    (bundle / "training_model.onnx").write_bytes(b"")
    with pytest.raises(fedort.InputError, match=r"training_model\.onnx: the file is damaged"):
        fedort.Trainer(bundle)
