"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; MIT licence), with pixels in [0, 1]."""

import gzip
import hashlib
import http.client
import logging
import urllib.request
import zlib
from pathlib import Path
from typing import Literal

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.files import cache_folder, replacing

log = logging.getLogger(__name__)

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
_MAX_BYTES = 50_000_000

# Of the unpacked content, since distributions compress the files afresh.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def read_fashion_mnist(split: Literal["train", "test"], root: str | None) -> dict[str, Array]:
    """The pictures `x` and labels `y` of one split."""
    prefix = "train" if split == "train" else "t10k"
    images = np.frombuffer(_content(f"{prefix}-images-idx3-ubyte", root), np.uint8, offset=16)
    labels = np.frombuffer(_content(f"{prefix}-labels-idx1-ubyte", root), np.uint8, offset=8)
    return {"x": images.reshape(-1, 1, 28, 28) / np.float32(255), "y": labels}


def _content(name: str, root: str | None) -> bytes:
    """A file's verified bytes: from `root` if given, or else from Debian's package, the cache or the web."""
    cache = cache_folder() / "fashion-mnist"
    for folder in [Path(root)] if root else [DEBIAN_FOLDER, cache]:
        for path in (folder / name, folder / f"{name}.gz"):
            if path.is_file():
                return _verified(name, path.read_bytes(), str(path))
    if root:
        raise InputError(f"data.root: {root} holds neither {name} nor {name}.gz")
    return _download(name, cache)


def _download(name: str, cache: Path) -> bytes:
    url = f"{URL}/{name}.gz"
    log.info("downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            packed = response.read(_MAX_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"fashion-mnist: cannot download {url} ({error}). Install Debian's dataset-fashion-mnist, "
            "or set data.root to a folder with the four files"
        ) from None
    content = _verified(name, packed, url)
    cache.mkdir(parents=True, exist_ok=True)
    with replacing(cache / f"{name}.gz") as file:
        file.write(packed)
    return content


def _verified(name: str, raw: bytes, source: str) -> bytes:
    try:
        content = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error):
        content = b""
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        raise InputError(f"{source}: the checksum is not that of Fashion-MNIST's {name}")
    return content
