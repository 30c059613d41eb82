"""A language model, from sites' text to an adapter: simulated, deployed, in pieces, narrowed and large."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx.reference import ReferenceEvaluator
from scipy.special import log_softmax

import fedort
from fedort.core.files import cache_folder
from fedort.core.mapping import LARGE_MODEL
from fedort.data.partition.site_files import write_shares
from fedort.data.text.tokenizer import load_tokenizer
from tests.support.bundles import initializers
from tests.support.commands import PATIENCE
from tests.support.federation import assert_same_weights
from tests.support.text import write_language_model, write_rows, write_tokenizer

SITES = {
    "north": ["It is cold.", "Snow.", "Ice, in the main."] * 3,
    "south": ["The sun shines there all the time."] * 6,
}
LORA = {"rank": 2, "alpha": 4, "targets": ["q_proj", "out"]}


@pytest.fixture(scope="module")
def folder(build_once):
    def lay_out(folder):
        write_tokenizer(folder, template=None)
        write_language_model(folder / "model.onnx")
        for site, answers in SITES.items():
            rows = [{"prompt": "How is it" + "?" * at, "response": text} for at, text in enumerate(answers)]
            write_rows(folder / "sites" / f"{site}.jsonl", rows)

    return build_once("language-model", lay_out)


def experiment(folder, **overrides):
    keys = {
        "rounds": 2,
        "model": {"path": folder / "model.onnx", "loss": "next-token", "lora": LORA},
        "data": {"train": folder / "sites", "tokenizer": folder, "clients": 2},
        "local": {"lr": 0.5, "batch_size": 4},
    }
    return fedort.Experiment.from_dict(keys).override({k.replace("__", "."): x for k, x in overrides.items()})


def surprises(model, folder, site):
    """The loss of each token of the responses, a row at a time and by ONNX's reference."""
    tokenizer, evaluator, found = load_tokenizer(str(folder)), ReferenceEvaluator(onnx.load(model)), []
    for row in map(json.loads, (folder / "sites" / f"{site}.jsonl").read_text().splitlines()):
        start, ids = (
            len(tokenizer.ids(row["prompt"] + "\n")),
            np.array([tokenizer.ids("{prompt}\n{response}</s>".format(**row))]),
        )
        (logits,) = evaluator.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        found += [-log_softmax(logits[0, at - 1])[ids[0, at]] for at in range(start, ids.shape[1])]
    return found


def test_the_loss_is_a_mean_over_all_sites_tokens_and_needs_no_other_logits(folder, tmp_path):
    run = fedort.simulate(experiment(folder, data__site_test=folder / "sites"), tmp_path / "run", workers=1)
    by_site = {site: surprises(run.export(tmp_path / "model.onnx"), folder, site) for site in SITES}
    first, last = run.metrics
    mean = np.mean(np.concatenate(list(by_site.values())))
    assert (last["holdout_loss"], last["holdout_perplexity"]) == pytest.approx((mean, np.exp(mean)), rel=1e-5)
    assert (
        last["holdout_loss/north"] == pytest.approx(np.mean(by_site["north"]), rel=1e-5)
        and mean < first["holdout_loss"]
    )
    for model in run, tmp_path / "model.onnx":
        assert fedort.evaluate(model, folder / "sites")["perplexity"] == pytest.approx(np.exp(mean), rel=1e-5)
    graph = onnx.load(run.folder / "bundle" / "portable_model.onnx").graph
    assert not {"raw", "logits"} & {name for node in graph.node for name in node.output}


def test_devices_reach_the_simulation_s_adapter_and_send_nothing_more(folder, tmp_path):
    lora = LORA | {"dropout": 0.3, "freeze_a": True}
    settings = experiment(folder, model__lora=lora, data__holdout=0.3, privacy__secure_aggregation=True)
    simulated = fedort.simulate(settings, tmp_path / "simulated", workers=1)
    with ExitStack() as stack:
        server = stack.enter_context(
            fedort.Server(settings, tmp_path / "served", listen="127.0.0.1:0", status=None)
        )
        report = fedort.Client(server.address, folder / "sites" / "north.jsonl").check()
        assert "It learns to write 12 tokens: 'It is cold.</s>'" in report
        for site in SITES:
            stack.enter_context(
                fedort.Client(
                    server.address, folder / "sites" / f"{site}.jsonl", model=tmp_path / f"{site}.onnx"
                )
            )
        served = server.wait(PATIENCE)
    assert_same_weights(served.weights(), simulated.weights(), 1e-6)
    assert served.metrics[-1]["holdout_perplexity"] == pytest.approx(
        simulated.metrics[-1]["holdout_perplexity"]
    )
    assert all("lora_B" in name for name in served.weights())

    start, end = (
        safetensors.numpy.load_file(
            served.export(tmp_path / f"{n}", n, format="peft") / "adapter_model.safetensors"
        )
        for n in (0, 2)
    )
    assert [np.array_equal(start[name], end[name]) for name in sorted(end)] == [True, False] * 2
    a, b = (end[f"base_model.model.mix.q_proj.lora_{factor}.weight"] for factor in "AB")
    base, merged = (
        initializers(path)["mix.q_proj.weight"]
        for path in (folder / "model.onnx", served.export(tmp_path / "m.onnx"))
    )
    np.testing.assert_allclose(merged, base + 2 * b @ a, atol=1e-6)
    assert fedort.generate(tmp_path / "m.onnx", "How", tokens=3) == fedort.generate(
        simulated, ["How"], tokens=3
    )


def test_dropout_changes_the_training_and_privacy_clips_it(folder, tmp_path):
    plain, dropped, private = (
        fedort.simulate(experiment(folder, rounds=1, **keys), tmp_path / str(at), workers=1)
        for at, keys in enumerate(
            [
                {},
                {"model__lora": LORA | {"dropout": 0.3, "freeze_a": True}},
                {"privacy": {"clip": 1e-3, "noise_multiplier": 1e-2}},
            ]
        )
    )
    assert all(
        np.abs(plain.weights()[name] - values).max() > 1e-3 for name, values in dropped.weights().items()
    )
    moved = np.sqrt(sum(np.sum((x - private.weights(0)[name]) ** 2) for name, x in private.weights().items()))
    assert 0 < moved < 1.2e-3


@pytest.mark.parametrize("strategy", ["fedavg", "fedsam"])
def test_a_batch_in_pieces_has_the_whole_one_s_gradient(folder, tmp_path, engine, strategy):
    keys = {"strategy": strategy, "rounds": 1, "local__momentum": 0.5}
    whole, in_pieces = (
        fedort.simulate(
            experiment(folder, **keys, local__micro_batch_size=size),
            tmp_path / str(size),
            workers=1,
            engine=engine,
        )
        for size in ("", 3)
    )
    assert_same_weights(in_pieces.weights(), whole.weights(), 1e-6)
    assert in_pieces.metrics[0]["train_loss"] == pytest.approx(whole.metrics[0]["train_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "share", "error"), [("bfloat16", 0.5, 1e-3), ("float16", 0.5, 2e-4), ("int8", 0.27, 2e-3)]
)
def test_a_narrowed_base_is_smaller_and_is_the_one_that_is_exported(folder, tmp_path, kind, share, error):
    settings = experiment(
        folder, rounds=1, model__frozen_dtype=kind, data__test=folder / "sites" / "north.jsonl"
    )
    run, base = fedort.simulate(settings, tmp_path / "run", workers=1), initializers(folder / "model.onnx")
    assert (run.folder / "bundle" / "constants.bin").stat().st_size < share * 1.01 * sum(
        x.nbytes for x in base.values()
    )
    onnx.checker.check_model(exported := run.export(tmp_path / "model.onnx"), full_check=True)
    assert run.metrics[0]["test_loss"] == pytest.approx(
        np.mean(surprises(exported, folder, "north")), rel=1e-5
    )
    untrained = initializers(run.export(tmp_path / "start.onnx", 0))
    assert untrained.keys() == base.keys()
    assert 0 < max(np.abs(untrained[name] - base[name]).max() for name in base) < error


def test_a_large_base_is_stored_once_and_outlives_the_cache(folder, tmp_path, monkeypatch, engine):
    kind = "int8" if engine == "training" else "float32"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = write_language_model(tmp_path / "large.onnx", spare=LARGE_MODEL // 256)
    keys = {"model__path": model, "model__frozen_dtype": kind, "data__test": folder / "sites" / "north.jsonl"}
    run = fedort.simulate(experiment(folder, **keys, rounds=1), tmp_path / "run", workers=1, engine=engine)
    own = [status for path in run.folder.rglob("*") if (status := path.stat()).st_nlink == 1]
    assert sum(status.st_size for status in own) < 2**20

    shutil.rmtree(cache_folder())
    run = fedort.simulate(experiment(folder, **keys), run.folder, workers=1, engine=engine)
    assert run.metrics[1]["test_loss"] == pytest.approx(
        np.mean(surprises(run.export(tmp_path / "one.onnx"), folder, "north")), rel=1e-5
    )
    monkeypatch.setattr("fedort.store.onnx_files.MAX_MESSAGE", LARGE_MODEL // 2)
    assert run.export(tmp_path / "two.onnx").stat().st_size < 2**20
    np.testing.assert_equal(initializers(tmp_path / "two.onnx"), initializers(tmp_path / "one.onnx"))
    assert fedort.Predictor(tmp_path / "two.onnx")(["How"]).shape[0] == 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data__tokenizer": "absent"}, "there is no such tokenizer"),
        ({"model__lora": {"targets": "k_proj"}}, "k_proj matches no float initializer"),
        ({"model__lora": "", "model__frozen_dtype": "int8"}, "no matrix or kernel is frozen"),
        ({"evaluation__metrics": "auc", "data__holdout": 0.2}, "auc does not suit .* it has perplexity"),
    ],
)
def test_refusals(folder, tmp_path, keys, cause):
    with pytest.raises(fedort.InputError, match=cause):
        fedort.simulate(experiment(folder, **keys), tmp_path / "run", workers=1)


def test_a_run_s_text_splits_into_files_and_trains_on(folder, tmp_path):
    whole = experiment(folder, rounds=1, data__train=folder / "sites" / "north.jsonl")
    write_shares(whole.data, whole.seed, tmp_path / "shares")
    (tmp_path / "shares" / "CHANGELOG.md").write_text("No site.")
    run = fedort.simulate(whole, tmp_path / "whole", workers=1)
    split = fedort.simulate(
        whole.override({"data.train": tmp_path / "shares"}), tmp_path / "split", workers=1
    )
    assert_same_weights(split.weights(), run.weights())
    trainer, south = fedort.Trainer(run, lr=0.5), folder / "sites" / "south.jsonl"
    before = trainer.evaluate(south)["loss"]
    trainer.fit(south)
    assert trainer.evaluate(south)["loss"] < before and len(fedort.Predictor(run)(south)) == 6


def test_an_adapter_that_peft_would_untie_is_refused(folder, tmp_path):
    run = fedort.simulate(experiment(folder, rounds=1, model__train="embed"), tmp_path / "run", workers=1)
    with pytest.raises(fedort.InputError, match=r"embed\.weight is an embedding and a layer's weight"):
        run.export(tmp_path / "adapter", format="peft")
