"""`fedort install`, with a real pip and wheels that are made here."""

import platform
import zipfile

import pytest

from fedort.engine import wheels

pytestmark = pytest.mark.skipif(bool(wheels.why_not("webgpu")), reason=f"no WebGPU on {platform.machine()}")

WHICH = "from fedort.engine import wheels; print(wheels.import_runtime('onnxruntime').__version__)"


def write_wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        record = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        wheel.writestr(f"{record}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{record}/RECORD", "")


@pytest.fixture
def offline(tmp_path):
    folders = {"PIP_FIND_LINKS": str(tmp_path), wheels.FOLDER_VARIABLE: str(tmp_path / "runtime")}
    return {"environment": folders | {"PIP_NO_INDEX": "1", "PIP_CONSTRAINT": ""}}


@pytest.mark.slow
def test_a_runtime_comes_first_until_it_is_removed_and_a_failure_changes_nothing(cli, offline, tmp_path):
    write_wheel(tmp_path, "onnxruntime", "99.0")
    write_wheel(tmp_path, "onnxruntime_ep_webgpu", "1.0")
    cli("install", "webgpu", **offline).exits(0)
    (tmp_path / "onnxruntime-99.0-py3-none-any.whl").unlink()
    assert "nothing has changed" in cli("install", "webgpu", **offline).exits(1).stderr
    assert cli.python("-c", WHICH, **offline).exits(0).stdout.strip() == "99.0"
    assert "Run: fedort install webgpu" in cli("doctor", **offline).exits(1).stdout  # it is an empty shell
    cli("install", "cpu", **offline).exits(0)
    assert not list(tmp_path.glob("runtime*"))


def test_a_folder_with_other_files_is_left_alone(cli, offline, tmp_path):
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime/thesis.tex").touch()
    cli("install", "cpu", **offline).fails("holds other files")
    assert (tmp_path / "runtime/thesis.tex").exists()
