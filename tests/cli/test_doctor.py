import dataclasses
import os
import re

import pytest

from fedort import FedortError
from fedort.cli.doctor import doctor
from fedort.engine import wheels
from fedort.engine.gpu import availability, device
from fedort.engine.gpu.adapter import Adapter
from fedort.engine.runtime import ort
from tests.support.engines import ENGINES, GPU


def before_the_rest(folder):
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"PYTHONPATH": path, wheels.FOLDER_VARIABLE: str(folder / "none")}


def steps(report):
    found = re.findall(
        r"^ok +(\w+ on \S+) +one step took the loss from (\S+) to (\S+)$", report, re.MULTILINE
    )
    return {subject: (float(before), float(after)) for subject, before, after in found}


def test_it_trains_a_step_with_each_engine(cli):
    report = cli("doctor", environment={"CUDA_VISIBLE_DEVICES": ""}).exits(0).stdout
    assert {subject for subject in steps(report) if "webgpu" not in subject} == {
        f"{e} on cpu" for e in ENGINES
    }
    assert all(after < before for before, after in steps(report).values())
    assert re.search(rf"^ok +onnxruntime +{ort.__version__}, with the providers .*CPU", report, re.MULTILINE)
    assert re.search("^absent +cuda .*NVIDIA", report, re.MULTILINE)


@pytest.mark.gpu
def test_it_trains_a_step_on_the_gpu(cli):
    report = cli("doctor").exits(0).stdout
    assert set(steps(report)) >= {f"{engine} on {device.named_gpu(GPU)}" for engine in ENGINES}
    assert re.search(f"^ok +{GPU}:0 +{re.escape(device.named_gpu(GPU).adapter.name)}", report, re.MULTILINE)


def test_a_gpu_that_fails_its_trial_is_broken(monkeypatch, capsys):
    """The trial is a real one, of a GPU that is not there."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pretended = dataclasses.replace(device.APIS["cuda"], adapters=lambda: [Adapter("a GPU")])
    monkeypatch.setattr(device, "APIS", {"cuda": pretended})
    monkeypatch.setattr(
        availability, "obstacle", availability.obstacle.__wrapped__
    )  # so it is not remembered
    with pytest.raises(FedortError, match=r"something is broken: cuda:0$"):
        doctor.callback()
    assert re.search("^broken +cuda:0 ", capsys.readouterr().out, re.MULTILINE)


def test_it_names_clashing_wheels_and_the_command_that_mends_them(cli, tmp_path):
    (present,) = wheels.installed()
    other = "onnxruntime" if present == "onnxruntime-gpu" else "onnxruntime-gpu"
    (record := tmp_path / f"{other.replace('-', '_')}-1.22.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {other}\nVersion: 1.22.0\n")
    report = cli("doctor", environment=before_the_rest(tmp_path)).exits(1).stdout
    mend = re.search(r"^broken +wheels .* uninstall -y (.*?) && .* install (\S+)$", report, re.MULTILINE)
    assert set(mend[1].split()) == {present, other}
    assert mend[2] == "cuda"


def test_what_an_uninstall_leaves_of_onnxruntime_is_explained(cli, experiment_file, tmp_path):
    (husk := tmp_path / "site" / "onnxruntime").mkdir(parents=True)
    (husk / "__init__.py").touch()
    environment = before_the_rest(husk.parent)
    report = cli("doctor", environment=environment).exits(1).stdout
    assert re.search("^broken +onnxruntime .* -m pip install onnxruntime", report, re.MULTILINE)
    cli.simulate(experiment_file, tmp_path / "run", environment=environment).fails("pip install", status=1)
