from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from fedort import InputError
from fedort.core.system import system
from fedort.rounds.messages import Checkpoint
from fedort.store.checkpoints import Checkpoints
from fedort.store.journal import Journal
from tests.support.federation import snapshot, write_model_with_table


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path):
    with closing(Journal(tmp_path / "new/run")) as first:
        first.staged_bundle.mkdir()
        with pytest.raises(InputError, match="another fedort process"):
            Journal(tmp_path / "new/run")
        assert first.staged_bundle.exists()
    assert not list(tmp_path.iterdir())


def test_what_is_not_a_run_is_not_written_to(tmp_path):
    (tmp_path / "bundle").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="holds other files"):
        Journal(tmp_path)
    with pytest.raises(InputError, match="this is a file"):
        Journal(tmp_path / "bundle")
    assert snapshot(tmp_path) == before


def test_a_crash_during_set_up_does_not_block_the_folder(simulate, tmp_path):
    for name in "lock", "run.json.partial", "bundle.partial/checkpoint", "bundle/checkpoint":
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_bytes(b"half")
    assert simulate().kept_rounds == [1, 2, 3]
    assert not list(tmp_path.rglob("*.partial"))


def test_a_checkpoint_holds_the_strategys_state_with_the_weights(tmp_path):
    written = Checkpoint(7, np.ones(3, np.float32), {"weights": np.full(3, 0.1)}, ("é",), {"round": 7})
    Checkpoints(tmp_path).write(written)
    np.testing.assert_equal(vars(Checkpoints(tmp_path).read(7)), vars(written))


def test_a_checkpoint_that_is_being_read_does_not_stop_the_run(simulate, tmp_path):
    """Windows cannot delete it just then."""
    held = []

    def read_for_a_round(metrics):
        while held and metrics["round"] > 2:
            held.pop().close()
        if metrics["round"] == 1:
            held.append((tmp_path / "run/rounds/000001.safetensors").open("rb"))

    assert simulate({"rounds": 4, "keep_rounds": 1}, on_round=read_for_a_round).kept_rounds == [4]


@pytest.mark.linux("a process's memory maps")
def test_on_windows_nothing_in_a_new_bundle_is_open_when_it_moves(simulate, tmp_path, monkeypatch):
    def rename(source, target):
        held = *psutil.Process().memory_maps(), *psutil.Process().open_files()
        assert not [file.path for file in held if Path(file.path).is_relative_to(source)]
        source.replace(target)

    monkeypatch.setattr(system, "CAN_MOVE_OPEN_FILES", False)
    monkeypatch.setattr(system, "rename", rename)
    assert "test_loss" in simulate(write_model_with_table(tmp_path / "model.onnx")).metrics[0]
