import gzip
import pickle
import struct
import tracemalloc
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fedort import InputError
from fedort.data.formats.folders import client_files, holds_clients
from fedort.data.formats.unpacking import FREE_BYTES
from fedort.data.loading import load
from fedort.data.sources import read
from tests.support.data import arrays, classifier, idx, lists, schema

X, Y = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.uint8([0, 1, 1, 0])
GRID = classifier(2, 3)


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f8")])
@pytest.mark.parametrize("names", [("x.npy", "y.npy", ""), ("X_train.npy", "y_train.npy", "X_train.npy")])
def test_npy_files_are_a_folder_or_a_pair(tmp_path, x, names):
    np.save(tmp_path / names[0], x)
    np.save(tmp_path / names[1], Y)
    for budget in (0, 2**20):
        data = load(tmp_path / names[2], GRID, budget=budget)
        assert (data.stream is None) == bool(budget)
        assert data.digest() == load((X, Y), GRID).digest()


def test_a_mapped_array_is_never_held_whole_and_its_faults_name_their_row(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**14, 2**10))
    x[12_345, 7], x[9, 0] = np.nan, 3
    np.save(tmp_path / "y.npy", np.zeros(len(x), int))
    for source in (tmp_path, (x, np.zeros(len(x)))):
        tracemalloc.start()
        data = load(source, classifier(2**10), schema=schema(scale=2))
        assert data.take(np.array([16_000, 9])).arrays["x"][:, 0].tolist() == [0, 6]
        with pytest.raises(InputError, match="array x has nan in row 12345"):
            data.digest()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 2


@pytest.mark.parametrize("pack", [("", bytes), (".gz", gzip.compress)])
def test_idx_pictures_lie_between_0_and_1_unless_a_scale_is_given(tmp_path, pack):
    for prefix, rows in (("train", 4), ("t10k", 2)):
        (tmp_path / f"{prefix}-images-idx3-ubyte{pack[0]}").write_bytes(pack[1](idx(X[:rows])))
        (tmp_path / f"{prefix}-labels-idx1-ubyte{pack[0]}").write_bytes(pack[1](idx(Y[:rows])))
    x, y = arrays(tmp_path / f"train-images-idx3-ubyte{pack[0]}", classifier(6))
    np.testing.assert_allclose(x, X.reshape(4, 6) / 255, rtol=1e-7)
    assert y.tolist() == Y.tolist()
    assert lists(tmp_path, classifier(1, 2, 3), scale=1)[0] == X[:, None].tolist()
    assert len(load(tmp_path, GRID, "test")) == 2


def test_labels_in_arrays_are_names_or_class_numbers():
    assert lists((X, ["b", "a", "a", "b"]), GRID)[1] == [1, 0, 0, 1]
    assert lists((X, Y), GRID, classes=["b", "a"])[1] == Y.tolist()
    assert lists((X, Y + 1), GRID, classes=[2, 1])[1] == [1, 0, 0, 1]
    assert lists({"x": X, "kind": Y}, GRID, target="kind")[1] == Y.tolist()
    with pytest.raises(InputError, match="has 2 in row 1: the model has 2 classes"):
        lists((X, Y + 1), GRID)


def test_pickles_short_files_and_lone_arrays_are_refused(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    np.save(tmp_path / "x.npy", np.array([{}] * 4))
    with pytest.raises(InputError, match=r"x\.npy: it holds pickled"):
        read(tmp_path)
    (tmp_path / "data").write_bytes(pickle.dumps((X, Y)))
    with pytest.raises(InputError, match="a pickle can run code"):
        read(tmp_path / "data")
    (tmp_path / "a-images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *[2**31] * 3))
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path / "a-images-idx3-ubyte")
    np.save(tmp_path / "site_x.npy", X)
    with pytest.raises(InputError, match=r"labels should be beside it, in site_y\.npy"):
        read(tmp_path / "site_x.npy")


def test_an_npz_bomb_is_refused(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.save(member, np.zeros(FREE_BYTES + 1, np.uint8))
    with pytest.raises(InputError, match="decompression bomb"):
        read(tmp_path / "a.npz")


class Items:
    """What PyTorch asks of a dataset."""

    def __init__(self, item, **attributes):
        self.item, self.calls = item, []
        vars(self).update(attributes)

    def __len__(self):
        return len(X)

    def __getitem__(self, at):
        self.calls.append(at)
        return self.item(at)


@pytest.mark.parametrize(
    "item",
    [
        lambda at: (X[at], int(Y[at])),
        lambda at: (X[at].tolist(), "ab"[Y[at]]),
        lambda at: {"img": Image.fromarray(X[at]), "label": Y[at], "writer": "w"},
        lambda at: {"pixels": X[at], "target": Y[at : at + 1]},
    ],
)
def test_indexable_datasets(item):
    assert lists(Items(item), GRID, scale=1) == (X.tolist(), Y.tolist())


def test_items_are_fetched_once_for_each_use_and_their_own_class_names_count():
    items = Items(lambda at: (X[at], 0), classes=["dog"])
    data = load(items, GRID, schema=schema(classes=["cat", "dog"]))
    items.calls.clear()
    for _ in range(2):
        assert data.take(np.array([3, 1])).arrays["target"].tolist() == [1, 1]
    assert items.calls == [3, 1, 3, 1]
    with pytest.raises(InputError, match=r"item\[1\] has 7 in row 3"):
        load(Items(lambda at: (X[at], 7)), GRID).take(np.array([3]))


def test_rows_that_number_their_classes_are_matched_by_the_names():
    features = {"a": None, "label": SimpleNamespace(names=["dog", "cat"])}
    rows = Items(lambda at: {"a": at, "label": int(Y[at])}, features=features)
    assert lists(rows, classifier(1), classes=["cat", "dog"])[1] == (1 - Y).tolist()
    assert lists(rows, classifier(1))[1] == Y.tolist()


def test_a_folder_of_clients_may_mix_formats(tmp_path):
    for name in (
        "a.b.CSV.gz",
        "c.parquet",
        "d/x.npy",
        "e.v2/cat/1.png",
        "~$c.csv",
        "notes.txt",
        "plots/1.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(client_files(tmp_path)[0]) == ["a.b", "c", "d", "e.v2"]
    assert [holds_clients(tmp_path / name) for name in ("", "d", "e.v2")] == [True, False, False]
