"""The reader, on a stand-in of three images for each split."""

import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from fedort import InputError
from fedort.core.signature import Field
from fedort.data.formats import fashion_mnist
from fedort.data.loading import load

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 1, 28, 28), np.uint8)
LABELS = np.array([[9, 0, 3], [1, 2, 4]], np.uint8)
FILES = {}
for prefix, pixels, labels in zip(["train", "t10k"], PIXELS, LABELS, strict=True):
    FILES[f"{prefix}-images-idx3-ubyte"] = struct.pack(">4i", 2051, 3, 28, 28) + pixels.tobytes()
    FILES[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2i", 2049, 3) + labels.tobytes()


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """The folder that a loopback server offers in place of the web."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
        monkeypatch.setattr(fashion_mnist, "SHA256", digests)
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "debian")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield folder
        server.shutdown()


def fill(folder, packed=True):
    folder.mkdir(exist_ok=True)
    for name, content in FILES.items():
        (folder / (name + ".gz" * packed)).write_bytes(gzip.compress(content) if packed else content)
    return str(folder)


def assert_reads(root=None, shape=(1, 28, 28)):
    signature = Field("x", "float32", shape), Field("target", "int64", (), target=True, low=0, high=9)
    for split, pixels, labels in zip(["train", "test"], PIXELS, LABELS, strict=True):
        data = load("fashion-mnist", signature, split, root)
        np.testing.assert_allclose(data.arrays["x"], pixels.reshape(3, *shape) / 255, rtol=1e-7)
        np.testing.assert_array_equal(data.arrays["target"], labels)


@pytest.mark.parametrize(("packed", "shape"), [(True, (1, 28, 28)), (False, (784,)), (True, (28, 28, 1))])
def test_from_a_named_folder_in_the_models_shape(tmp_path, packed, shape):
    assert_reads(fill(tmp_path / "mine", packed), shape)


def test_from_debians_package(tmp_path):
    fill(tmp_path / "debian")
    assert_reads()
    assert not (tmp_path / "cache").exists()


def test_a_named_folder_is_the_only_place_looked_in(mirror, tmp_path):
    fill(mirror)
    with pytest.raises(InputError, match=r"data\.root: .* holds neither train-images"):
        assert_reads(str(tmp_path))


def test_a_download_is_cached(mirror):
    fill(mirror)
    assert_reads()
    for path in mirror.iterdir():
        path.unlink()
    assert_reads()


@pytest.mark.parametrize(
    "content", [gzip.compress(b"other", mtime=0), gzip.compress(b"cut short", mtime=0)[:-9], b"<html>"]
)
def test_a_wrong_checksum_is_refused_and_not_cached(mirror, tmp_path, content):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(content)
    for root in None, str(mirror):
        with pytest.raises(InputError, match=r"train-images-idx3-ubyte\.gz: the checksum is not"):
            assert_reads(root)
    assert not (tmp_path / "cache").exists()


def test_a_failed_download_names_the_ways_out():
    with pytest.raises(InputError, match=r"cannot download .*404.*dataset-fashion-mnist.*data\.root"):
        assert_reads()
