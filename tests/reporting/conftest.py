import json
import shutil

import pytest

from fedort.store.history import write_lines
from tests.support.damage import editing


@pytest.fixture
def write_run(finished_run, tmp_path):
    """A copy of a real run, with other settings and with a history chosen to be awkward."""

    def write(name, lines, settings=None, diverged=None):
        folder = shutil.copytree(finished_run.folder, tmp_path / name)
        with editing(folder / "run.json") as header:
            for dotted, value in ({"rounds": len(lines)} | (settings or {})).items():
                section, _, key = dotted.rpartition(".")
                (header["experiment"][section] if section else header["experiment"])[key] = value
        shutil.rmtree(folder / "rounds")  # or they would make up for any lines left out
        usual = {"seconds": 0.5, "clients": 3, "train_loss": 1.0, "bytes_up": 1000, "bytes_down": 3000}
        history = [{"round": at} | usual | line for at, line in enumerate(lines, start=1)]
        write_lines(folder / "metrics.jsonl", history)
        if diverged:
            note = {"format": 1, "fingerprint": "", "rounds": len(lines), "diverged": diverged}
            (folder / "sweep.json").write_text(json.dumps(note))
        return folder

    return write
