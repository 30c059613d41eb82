import numpy as np
import pytest

from fedort import InputError
from fedort.config.settings import DataSettings
from fedort.core.signature import Field
from fedort.data.loading import load
from fedort.data.partition.schemes import hold_out
from tests.support.data import load_population

SIGNATURE = (Field("x", "float32", ()), Field("target", "float32", (), target=True))


def write(path, count=23, save=np.savez, **others):
    save(path, x=np.arange(count), y=-np.arange(count), **others)
    return str(path)


def rows_by_client(seed=0, **settings):
    population = load_population(DataSettings(**settings), SIGNATURE, seed)
    return {client: population.data_of(client).arrays["x"].tolist() for client in population.shares}


def test_one_file_is_dealt_evenly_among_ten_clients(tmp_path):
    train = write(tmp_path / "a.npz")
    rows = rows_by_client(train=train)
    assert [len(share) for share in rows.values()] == [3] * 3 + [2] * 7
    assert sorted(row for share in rows.values() for row in share) == list(range(23))
    assert rows == rows_by_client(train=train) != rows_by_client(seed=1, train=train)
    names = list(rows_by_client(train=train, clients=11))
    assert names == sorted(names)
    with pytest.raises(InputError, match=r"23 examples are too few for data\.clients = 24"):
        rows_by_client(train=train, clients=24)


def test_a_folder_has_a_client_for_each_file(tmp_path):
    with pytest.raises(InputError, match="the folder has no data"):
        rows_by_client(train=str(tmp_path))
    write(tmp_path / "b.npz", 1)
    write(tmp_path / "a.npz", 2)
    (tmp_path / "._a.npz").touch()
    (tmp_path / "notes.txt").touch()
    assert list(rows_by_client(train=str(tmp_path)).items()) == [("a", [0, 1]), ("b", [0])]
    with pytest.raises(InputError, match=r"holds 2 clients, but data\.clients is 3"):
        rows_by_client(train=str(tmp_path), clients=3)


@pytest.mark.parametrize(
    ("count", "fraction", "held"), [(20, 0.25, 5), (20, 0, 0), (1, 0.9, 0), (3, 0.99, 2)]
)
def test_holding_out_leaves_something_to_train_on(count, fraction, held):
    training, held_out = hold_out(load((np.arange(count),) * 2, SIGNATURE), fraction, 0, "a")
    assert len(held_out) == held
    assert sorted([*training.arrays["x"], *held_out.arrays["x"]]) == list(range(count))


def test_pickles_are_never_read(tmp_path):
    objects = np.array([{}, {}])
    assert len(load(write(tmp_path / "a.npz", unused=objects), SIGNATURE)) == 23
    with pytest.raises(InputError, match="array target cannot be read: it holds pickled"):
        load(write(tmp_path / "a.npz", target=objects), SIGNATURE)


@pytest.mark.filterwarnings("ignore:Data type alias")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_read_correctly(tmp_path, save):
    path = tmp_path / "a.npz"
    digest, whole = load(write(path, 2000, save), SIGNATURE).digest(), path.read_bytes()
    for at in [*range(200), *range(len(whole) - 130, len(whole))]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :])
        try:
            assert load(path, SIGNATURE).digest() == digest
        except InputError as error:
            assert str(error).startswith(f"{path}: ")
