import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedort import InputError
from fedort.config import validation
from fedort.config.settings import DataSettings
from fedort.data.partition.site_files import write_shares
from tests.support.data import classifier, idx, load_population

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 256, (30, 2, 2), np.uint8), np.arange(30, dtype=np.uint8) % 3
NAMES = np.array(["=cat", "Dog", "emu"])
SITES = np.array(["../up", "North", "north", "1.0", "2"])[np.arange(30) % 5]
FRAME = pd.DataFrame(X.reshape(30, 4) - [0.5, 0.125, 0, -1000], columns=list("abcd"))
FRAME = FRAME.assign(site=SITES, label=NAMES[Y])
SIGNATURE = classifier(2, 2, classes=3)


def write(folder, form):
    match form:
        case "t.csv":
            gaps = FRAME.assign(a=FRAME["a"].where(FRAME.index != 4))
            gaps.to_csv(folder / form, sep=";", decimal=",", encoding="utf-16")
        case "t.parquet":
            FRAME.to_parquet(folder / form)
        case "t.npz":
            np.savez(folder / form, x=X, y=NAMES[Y], site=SITES)
        case "t_x.npy":
            np.save(folder / form, np.asfortranarray(X))
            np.save(folder / "t_y.npy", Y)
        case "images-idx3-ubyte":
            (folder / form).write_bytes(idx(X))
            (folder / "labels-idx1-ubyte").write_bytes(idx(Y))
        case "pictures":
            for at in range(30):
                (folder / form / NAMES[Y[at]]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(X[at]).save(folder / form / NAMES[Y[at]] / f"{at}.png")
    return folder / form


def clients_of(**keys):
    population = load_population(validation.convert(keys, DataSettings), SIGNATURE, 5)
    return {client: population.data_of(client).digest() for client in population.clients}


@pytest.mark.parametrize(
    ("form", "partition"),
    [
        ("t.csv", "dirichlet"),
        ("t.csv", {"kind": "column", "column": "site"}),
        ("t.parquet", "shards"),
        ("t.npz", {"kind": "column", "column": "site"}),
        ("t_x.npy", "labels"),
        ("images-idx3-ubyte", "quantity"),
        ("pictures", "dirichlet"),
    ],
)
def test_the_written_files_are_the_clients_of_a_simulation(tmp_path, form, partition):
    shared = {"clients": 4, "ignore": "site", "missing": "drop"}
    whole = shared | {"train": write(tmp_path, form), "partition": partition}
    distribution = write_shares(validation.convert(whole, DataSettings), 5, tmp_path / "out")
    assert clients_of(**shared, train=tmp_path / "out") == clients_of(**whole)
    assert np.sum(list(distribution.counts.values()), axis=0).tolist() == [10, 10 - (form == "t.csv"), 10]


def test_an_id_that_windows_forbids_as_a_file_s_name_is_kept(tmp_path):
    np.savez(tmp_path / "t.npz", x=X, y=Y, site=np.resize(["CON", "aux.lab", "ada"], len(Y)))
    whole = {"train": tmp_path / "t.npz", "partition": {"kind": "column", "column": "site"}}
    write_shares(validation.convert(whole, DataSettings), 5, out := tmp_path / "out")
    assert {path.name for path in out.iterdir()} == {"%43ON.npz", "%61ux.lab.npz", "ada.npz"}
    assert clients_of(train=out) == clients_of(**whole)
    assert clients_of(train=out).keys() == {"CON", "aux.lab", "ada"}


def test_the_command_prints_the_labels_and_keeps_text_as_text(tmp_path, cli):
    out = tmp_path / "out"
    done = cli("partition", write(tmp_path, "t.csv"), "-o", out, "--column", "Site").exits(0)
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["client", "examples", "=cat", "Dog", "emu"],
        ["%2E.%2Fup", "6", "2", "2", "2"],
        ["1", "6", "2", "2", "2"],
        ["2", "6", "2", "2", "2"],
        ["North", "12", "4", "4", "4"],
    ]
    assert sorted(path.name for path in out.iterdir()) == ["%2E.%2Fup.csv", "1.csv", "2.csv", "North.csv"]
    assert ",'=cat" in (out / "1.csv").read_text() and ",=" not in (out / "1.csv").read_text()
    cli("partition", tmp_path / "t.csv", "-o", out).fails("not an empty folder")


@pytest.mark.posix("symbolic links")
def test_a_failure_leaves_nothing_behind(tmp_path):
    pictures = write(tmp_path, "pictures")
    (pictures / "emu" / "gone.png").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError):
        write_shares(DataSettings(train=str(pictures)), 0, tmp_path / "deep" / "out")
    with pytest.raises(InputError, match="too few"):
        write_shares(DataSettings(train=str(pictures), clients=99), 0, tmp_path / "deep" / "out")
    assert not (tmp_path / "deep").exists()
