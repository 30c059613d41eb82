import numpy as np
import onnx
import pytest

import fedort
from tests.support.bundles import (
    BATCH,
    MODELS,
    TWO_LAYER_WEIGHTS,
    exported,
    index_of,
    initializers,
    prepared,
    randn,
    roles,
    write_model,
)

MIXED = """(float[n, 4] x) => (float[n, 3] y) {
    centred = Sub(x, offset)
    a = MatMul(centred, w)
    b = Add(a, b0)
    c = Mul(b, half)
    d = Mul(c, gain)
    y = Add(d, blocked)
    dangling = MatMul(x, spare)
}"""
MIXED_WEIGHTS = {
    "offset": randn(4),
    "w": randn(4, 3),
    "b0": np.zeros(3, np.float32),
    "half": np.float32(0.5),
    "gain": randn(3),
    "blocked": np.array([0, 0, -1e4], np.float32),
    "spare": randn(4, 2),
}


def trained(bundle):
    return {name for name, role in roles(bundle).items() if role == "weight"}


def test_weights_are_told_from_constants_and_the_guesses_are_reported(tmp_path):
    bundle = prepared(tmp_path, write_model(tmp_path, MIXED, MIXED_WEIGHTS), loss="l1")
    assert trained(bundle) == {"w", "b0", "gain"}
    assert index_of(bundle).guesses == (
        "offset is not trained (rescales the input); model.train overrides that",
        "w, b0 are trained (in a layer); model.freeze overrides that",
        "half is not trained (a single number); model.train overrides that",
        "gain is trained (an operand of Mul); model.freeze overrides that",
        "blocked is not trained (a mask); model.train overrides that",
        "no gradient reaches spare, so training leaves that as it is",
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train": ["*"]}, {"w", "b0", "gain"}),
        ({"train": ["*", "half"]}, {"w", "b0", "gain", "half"}),
        ({"train": "b*"}, {"b0"}),
        ({"train": ["*"], "freeze": ["gain"]}, {"w", "b0"}),
    ],
)
def test_globs_override_the_guesses(tmp_path, settings, expected):
    assert (
        trained(prepared(tmp_path, write_model(tmp_path, MIXED, MIXED_WEIGHTS), loss="l1", **settings))
        == expected
    )


def test_frozen_weights_neither_travel_nor_change(tmp_path):
    trainer = fedort.Trainer(prepared(tmp_path, freeze=["fc1.*"]), optimizer="adamw", lr=0.1)
    assert trainer.manifest.size == 18
    trainer.fit(BATCH)
    after = initializers(exported(trainer, tmp_path))
    assert {n for n, before in TWO_LAYER_WEIGHTS.items() if np.array_equal(before, after[n])} == {
        "fc1.weight",
        "fc1.bias",
    }


def test_large_frozen_weights_are_stored_once_for_both_graphs(tmp_path):
    bundle = prepared(tmp_path, name="mlp", freeze=["fc1.*", "fc2.*"])
    assert (bundle / "constants.bin").stat().st_size == 4 * (784 * 200 + 200 * 200)
    data, trainers = (
        (randn(4, 1, 28, 28), np.arange(4)),
        [fedort.Trainer(bundle, fused=f) for f in (True, False)],
    )
    expected = fedort.Trainer(prepared(tmp_path, name="mlp")).evaluate(data)["loss"]
    assert [t.evaluate(data)["loss"] for t in trainers] + [t.step(data) for t in trainers] == pytest.approx(
        [expected] * 4
    )


def test_a_glob_that_misses_a_renamed_weight_is_pointed_out_and_node_names_reach_it(tmp_path):
    path = MODELS / "transformer_op13" / "model.onnx"
    (warning,) = [g for g in index_of(prepared(tmp_path, path, freeze=["qkv.*"])).guesses if "renamed" in g]
    bundle = prepared(tmp_path, path, freeze=["/qkv/*"])
    (renamed,) = [name for name, role in roles(bundle).items() if role == "frozen" and name != "qkv.bias"]
    assert renamed.startswith("onnx::MatMul") and renamed in warning
    assert not any("renamed" in guess for guess in index_of(bundle).guesses)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"freeze": ["fc1.wieght"]},
            r"model.freeze: fc1.wieght matches no float initializer; did you mean fc1\.weight",
        ),
        ({"freeze": ["*"]}, "nothing is left to train"),
    ],
)
def test_globs_that_cannot_be_meant_are_refused(tmp_path, settings, message):
    with pytest.raises(fedort.InputError, match=message):
        prepared(tmp_path, **settings)


def test_weights_kept_in_constant_nodes_train(tmp_path):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        w = Constant<value = float[4, 3] {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3.5}>()
        y = MatMul(x, w)
    }"""
    trainer = fedort.Trainer(prepared(tmp_path, write_model(tmp_path, text, {})), lr=0.1)
    before = trainer.weights["w"]
    trainer.step(BATCH)
    np.testing.assert_array_equal(initializers(exported(trainer, tmp_path))["w"], trainer.weights["w"])
    assert not np.array_equal(before, trainer.weights["w"])


def test_statistics_that_an_exporter_merged_with_weights_get_their_own_initializers(tmp_path):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        h = BatchNormalization(x, "bn.weight", "bn.bias", "bn.bias", "bn.weight") y = MatMul(h, w)
    }"""
    weights = {"bn.weight": np.ones(4, np.float32), "bn.bias": np.zeros(4, np.float32), "w": randn(4, 3)}
    trainer = fedort.Trainer(prepared(tmp_path, write_model(tmp_path, text, weights), batch_norm="train"))
    trainer.step(BATCH)
    after = initializers(exported(trainer, tmp_path))
    np.testing.assert_allclose(after["h.running_mean"], 0.1 * BATCH[0].mean(0), atol=1e-6)
    np.testing.assert_allclose(after["bn.bias"], -0.01 * trainer.gradients["bn.bias"], atol=1e-7)


def test_layers_that_share_an_untrained_weight_get_a_warning(tmp_path):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        a = LayerNormalization(x, "ln.weight") b = Tanh(a)
        c = LayerNormalization(b, "ln.weight") y = MatMul(c, w)
    }"""
    path = write_model(tmp_path, text, {"ln.weight": np.ones(4, np.float32), "w": randn(4, 3)})
    assert "several layers share ln.weight" in index_of(prepared(tmp_path, path)).guesses[-1]


def test_the_dynamo_exporter_s_record_of_what_it_folded_is_heeded(tmp_path):
    text = "(float[n, 4] x) => (float[n, 3] y) { a = MatMul(x, val_1) b = MatMul(a, val_2) y = Mul(b, exp) }"
    path = write_model(tmp_path, text, {"val_1": randn(4, 5), "val_2": randn(5, 3), "exp": np.float32(2)})
    model = onnx.load(path)
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="p_w: PARAMETER target='w'\np_t: PARAMETER target='t'\nb_basis: BUFFER target='basis'",
    )
    for tensor, source in zip(model.graph.initializer, ("w", "basis", "t"), strict=True):
        value = model.graph.value_info.add()
        value.CopyFrom(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        value.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str([source, "val_0"]))
    onnx.save(model, path)
    bundle = prepared(tmp_path, path, loss="mse")
    assert trained(bundle) == {"val_1"}
    assert index_of(bundle).guesses == (
        "exp is not trained (a single number, but computed from t); model.train overrides that",
    )
