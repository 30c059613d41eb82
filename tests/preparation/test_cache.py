import onnx
import pytest

from fedort.config.settings import ModelSettings
from fedort.preparation import cache, child
from fedort.preparation.prepare import build_bundle, prepare
from tests.support import federation


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives a bundle, and whether it had to be prepared."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    apart, calls, made = child.run_apart, [], []
    monkeypatch.setattr(child, "run_apart", lambda *arguments: calls.append(apart(*arguments)))
    federation.write_model(tmp_path / "model.onnx")

    def run(seed=0, **keys):
        calls.clear()
        settings = ModelSettings(path=str(tmp_path / "model.onnx"), **keys)
        made.append(build_bundle(settings, seed, tmp_path / str(len(made))).verify())
        return made[-1], bool(calls)

    return run


def test_a_model_is_prepared_once_for_each_seed_and_settings(build):
    first, again = build(), build()
    assert (first[1], again[1], again[0].digest) == (True, False, first[0].digest)
    assert build(seed=1)[1] and build(freeze=("w1",))[1]


def test_a_run_takes_what_prepare_has_just_made(build, tmp_path):
    prepare(tmp_path / "model.onnx", tmp_path / "prepared", freeze="w1")
    assert not build(freeze=("w1",))[1]


def test_other_external_weights_and_a_damaged_entry_are_prepared_afresh(build, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    before = build()[0].initial_weights()
    (tmp_path / "weights").write_bytes(bytes(4) + (tmp_path / "weights").read_bytes()[4:])
    assert (build()[0].initial_weights() != before).sum() == 1

    next(tmp_path.glob("cache/fedort/bundles/*/eval_model.onnx")).write_bytes(b"?")
    assert [build()[1], build()[1]] == [True, False]


def test_a_full_cache_loses_the_oldest_and_an_unwritable_one_is_done_without(build, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 1)
    assert [build(seed)[1] for seed in (0, 1, 1)] == [True, True, False]
    assert len(list(tmp_path.glob("cache/fedort/bundles/*"))) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "model.onnx"))
    assert build()[1]
