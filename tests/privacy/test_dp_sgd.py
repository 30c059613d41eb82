"""DP-SGD: against Opacus's stored results, one example at a time, and in a run."""

import dp_accounting as dp
import numpy as np
import onnx
import pytest

import fedort
from fedort.config.settings import LocalSettings, Schema
from fedort.data.dataset import Dataset
from fedort.engine.compute import DEFAULT
from fedort.engine.dp_sgd.gradients import ClippedGradients
from fedort.engine.probing import made_up
from fedort.participant import Participant
from fedort.privacy import accounting
from fedort.privacy.accounting import Gaussian
from fedort.rounds.messages import DpSgd, Task
from fedort.store.bundle import Bundle
from fedort.store.run import read_checkpoint
from tests.privacy.test_correlated import STORED
from tests.privacy.test_runs import direct
from tests.support import federation
from tests.support.bundles import MODELS
from tests.support.cases import bundle_of
from tests.support.federation import assert_same_weights
from tests.support.text import write_language_model

DP_SGD = {"privacy": {"unit": "example", "clip": 0.5, "epsilon": 3}}
NOISELESS = {"privacy": {"unit": "example", "clip": 1e6, "noise_multiplier": 0}, "local.batch_size": 100}


def prepared(folder, **model):
    return Bundle.open(
        fedort.prepare(fedort.Experiment.from_dict({"rounds": 1, "model": model}), folder / "bundle")
    )


def summed(clipped, weights, batch, norm, piece_size=None):
    clipped.add(total := np.zeros(len(weights), np.float32), weights, batch, norm, 0, piece_size)
    return total


def assert_each_example_counts_alone(bundle, batch, weights):
    clipped = ClippedGradients(bundle, DEFAULT)
    assert not clipped.obstacle
    together, clipped.obstacle = summed(clipped, weights, batch, 0.3), "one at a time"
    alone = summed(clipped, weights, batch, 0.3)
    assert np.linalg.norm(together - alone) < 1e-5 * np.linalg.norm(alone)


def test_epsilon_is_opacus_s():
    for (noise, rate, steps), expected in zip(STORED["steps"], STORED["epsilons"], strict=True):
        assert accounting.epsilon([Gaussian(noise, rate, int(steps))], 1e-5) == pytest.approx(
            expected, abs=0.003
        )


@pytest.mark.parametrize("piece_size", [None, 3, "one at a time"])
@pytest.mark.parametrize("name", ["pictures", "tokens"])
def test_the_clipped_gradients_are_opacus_s(build_once, name, piece_size):
    def build(folder):
        (folder / "model.onnx").write_bytes(STORED[f"{name}/model"].tobytes())
        prepared(folder, path=folder / "model.onnx", freeze=["base.*"] * (name == "tokens"))

    bundle = Bundle.open(build_once(f"opacus-{name}", build) / "bundle")
    batch = Dataset(
        {field.name: STORED[f"{name}/{key}"] for field, key in zip(bundle.signature, "xy", strict=True)}, ""
    )
    clipped = ClippedGradients(bundle, DEFAULT)
    assert not clipped.obstacle
    if isinstance(piece_size, str):
        clipped.obstacle = piece_size
    found = bundle.manifest.split(
        summed(clipped, bundle.initial_weights(), batch, float(STORED[f"{name}/clip"]), piece_size) / 7
    )
    assert len(found) == sum(key.startswith(f"{name}/gradient/") for key in STORED)
    for key, values in found.items():
        expected = STORED[f"{name}/gradient/{key}"]
        assert np.linalg.norm(values - expected) < 1e-4 * np.linalg.norm(expected), key


@pytest.mark.parametrize(
    "case",
    [
        *("conv1d_groups_dilated_op13", "conv3d_op17", "convt_k3", "keras2_bn_frozen", "encoder_dynamo"),
        *("gpt_tied_dynlen_op14", "hf_bert_batch1_op20", "shared_layer_3d_op19", "unet_convt_op17"),
    ],
)
def test_real_exports_are_clipped_in_one_pass(case):
    bundle = Bundle.open(bundle_of(MODELS / case))
    assert_each_example_counts_alone(bundle, made_up(bundle, 5), bundle.initial_weights())


def test_lora_on_rows_with_more_or_fewer_labels(tmp_path):
    write_language_model(tmp_path / "model.onnx")
    bundle = prepared(
        tmp_path, path=tmp_path / "model.onnx", loss="next-token", lora={"rank": 2, "targets": ["q_proj"]}
    )
    batch, target = made_up(bundle, 4), next(field for field in bundle.signature if field.target)
    batch.arrays[target.name][0, :3], batch.arrays[target.name][2] = target.ignored, target.ignored
    assert_each_example_counts_alone(bundle, batch, bundle.initial_weights() + np.float32(0.1))


def test_a_long_text_does_not_change_the_gradients_of_a_model_that_sees_its_padding(tmp_path):
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        mean (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 2] logits)
        <float[3, 2] table = {0.1, -0.3, 0.5, 0.2, -0.4, 0.6}, int64[1] last = {2}> {
            mask = Cast<to = 1>(attention_mask)
            column = Unsqueeze(mask, last)
            rows = Gather(table, input_ids)
            kept = Mul(rows, column)
            logits = ReduceMean<axes = [1], keepdims = 0>(kept)
        }""")
    onnx.save(graph, tmp_path / "model.onnx")
    bundle, mask = prepared(tmp_path, path=tmp_path / "model.onnx"), np.ones((30, 40), np.int64)
    mask[1:, 3:] = 0
    arrays = {"input_ids": mask, "attention_mask": mask, bundle.signature[-1].name: np.zeros(30, np.int64)}
    batch, clipped = Dataset(arrays, "", schema=Schema(tokenizer="{}")), ClippedGradients(bundle, DEFAULT)
    both = [summed(clipped, bundle.initial_weights(), batch.take(slice(at, None)), 0.3) for at in (0, 1)]
    assert not clipped.obstacle and np.linalg.norm(np.subtract(*both)) <= 0.3


def test_a_class_s_weight_scales_its_examples_gradients(tmp_path, small_model):
    bundle = prepared(
        tmp_path, path=small_model, loss={"kind": "cross-entropy", "class_weights": [1, 3, 0.5]}
    )
    (x, y), weights = federation.examples(9, seed=0), federation.initial_weights()
    batch = Dataset(dict(zip((field.name for field in bundle.signature), (x, y), strict=True)), "")
    found = summed(ClippedGradients(bundle, DEFAULT), bundle.initial_weights(), batch, 1e6)
    each = [
        [1, 3, 0.5][y[i]] * bundle.manifest.join(federation.gradients(weights, x[[i]], y[[i]]))
        for i in range(9)
    ]
    np.testing.assert_allclose(found, sum(each), atol=1e-5)
    assert_each_example_counts_alone(bundle, batch, bundle.initial_weights())


def test_a_graph_whose_rows_are_mistaken_for_examples_is_caught(monkeypatch):
    monkeypatch.setattr("fedort.engine.dp_sgd.clipping_graph._PerExample._is_time_major", lambda *_: False)
    assert (
        "told apart" in ClippedGradients(Bundle.open(bundle_of(MODELS / "encoder_dynamo")), DEFAULT).obstacle
    )
    assert "Scan" in ClippedGradients(Bundle.open(bundle_of(MODELS / "gru_op17")), DEFAULT).obstacle


def test_an_example_that_is_not_finite_counts_as_nothing(small_bundle):
    bundle = Bundle.open(small_bundle)
    clipped, batch, weights = ClippedGradients(bundle, DEFAULT), made_up(bundle, 4), bundle.initial_weights()
    batch.arrays[bundle.signature[0].name][0] = np.inf
    np.testing.assert_allclose(
        summed(clipped, weights, batch, 1), summed(clipped, weights, batch.take(slice(1, 4)), 1), atol=1e-6
    )


@pytest.mark.parametrize(
    "more",
    [
        {"local.momentum": 0.9, "local.micro_batch_size": 16},
        {"strategy": "scaffold"},
        {"strategy": "feddyn"},
        {"strategy": {"name": "median", "personal": ["b2"]}, "local.optimizer": "adam"},
    ],
    ids=str,
)
def test_without_noise_or_clipping_it_is_the_algorithm_itself(simulate, more):
    expected = simulate(more | {"local.batch_size": 100}, "open")
    assert_same_weights(simulate(NOISELESS | more).weights(), expected.weights(), 1e-5)


def test_a_step_has_the_noise_and_the_batch_that_are_accounted_for(tmp_path, monkeypatch):
    sizes, add = [], ClippedGradients.add
    monkeypatch.setattr(
        ClippedGradients, "add", lambda self, *given: sizes.append(len(given[2])) or add(self, *given)
    )
    bundle = prepared(tmp_path, name="linear", input_shape=[3000], classes=2)
    terms, local = DpSgd(0.5, 2.0, None, 1e-5, 1), {"steps": 400, "batch_size": 5, "lr": 1}
    task = Task("train", 1, 0, LocalSettings(**local), dp_sgd=terms)
    data = made_up(bundle, 50).map(bundle.signature[0].name, np.zeros_like)
    update, _ = Participant(bundle).work(task, {"weights": bundle.initial_weights()}, "a", data, {})
    assert update.vectors["delta"][:5000].std() == pytest.approx(400**0.5 * 2 * 0.5 / 5, rel=0.07)
    assert sum(sizes) == pytest.approx(2000, abs=280) and np.var(sizes) > 2 and "loss" not in update.scalars


def test_each_site_calibrates_its_noise_and_the_run_stops_at_the_budget(simulate):
    run = simulate(DP_SGD, workers=2)
    assert 2.99 < run.metrics[-1]["epsilon"] <= 3 and run.metrics[-1]["train_loss"] is None
    assert len(read_checkpoint(run.folder, 3).ledger.sites) == 3
    assert_same_weights(simulate(DP_SGD, "one worker").weights(), run.weights())
    assert len(simulate(DP_SGD | {"rounds": 5}).metrics) == 3


def test_with_one_multiplier_the_smallest_site_sets_epsilon(simulate):
    run = simulate({"privacy": {"unit": "example", "clip": 0.5, "noise_multiplier": 2}})
    size = min(federation.CLIENT_SIZES.values())
    event = dp.PoissonSampledDpEvent(8 / size, dp.GaussianDpEvent(2))
    assert run.metrics[-1]["epsilon"] == pytest.approx(direct(event, 3 * 2 * -(-size // 8)), rel=1e-3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        *(
            ({"strategy": name}, "only through one client.gradient")
            for name in ("fedsam", "ditto", "mimelite")
        ),
        ({"data.standardize": "site"}, "one example would change all the others"),
        ({"local.epochs": [1, 3]}, "a range of local epochs"),
        ({"privacy.clip": "adaptive"}, "a fixed norm"),
        ({"privacy.noise_multiplier": 0.3}, "one round would bring ε to"),
    ],
)
def test_what_dp_sgd_cannot_cover_is_refused(simulate, more, message):
    with pytest.raises(fedort.InputError, match=message):
        simulate(DP_SGD | more)


def test_batch_norm_is_refused_with_a_way_out_that_works(tmp_path):
    experiment = fedort.Experiment.load(MODELS / "bn1d/experiment.toml", DP_SGD)
    with pytest.raises(fedort.InputError, match=r'set model\.batch_norm = "frozen"'):
        fedort.simulate(experiment, tmp_path / "run", workers=1)
    run = fedort.simulate(experiment.override({"model.batch_norm": "frozen"}), tmp_path / "run", workers=1)
    onnx.checker.check_model(run.export(tmp_path / "model.onnx"))
