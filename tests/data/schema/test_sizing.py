"""A model, its columns and its windows follow from the data, and a table's problems come at once."""

import logging
import tomllib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedort
from fedort.config import validation
from fedort.config.settings import DataSettings, Schema, Window
from fedort.core.signature import Field
from fedort.data.loading import load
from fedort.data.partition.schemes import hold_out
from fedort.data.partition.site_files import write_shares
from fedort.data.partition.training_data import TrainingData, sized
from fedort.data.sources import read
from tests.support.data import classifier, load_population, regressor

RANDOM, ROWS = np.random.default_rng(0), 60
NUMBERS = {name: RANDOM.normal(size=ROWS) for name in "ab"}
PASSENGERS = pd.DataFrame(
    {
        "PassengerId": range(1, ROWS + 1),
        "Survived": RANDOM.integers(2, size=ROWS),
        "Name": [f"Doe, No. {at}" for at in range(ROWS)],
        "Sex": RANDOM.choice(["male", "Male ", "female"], ROWS, p=[0.5, 0.1, 0.4]),
        "Age": [None, *range(20, 19 + ROWS)],
        "Fare": ["<5", *RANDOM.random(ROWS - 1)],
        "Port": RANDOM.choice(list("SCQ"), ROWS),
    }
)


@pytest.fixture
def size(tmp_path):
    def run(columns, model=None, privacy=None, **data):
        pd.DataFrame(columns).to_csv(path := tmp_path / "t.csv", index=False)
        keys = {
            "model": {"name": "mlp"} | (model or {}),
            "data": {"train": path} | data,
            "privacy": privacy or {},
        }
        experiment = fedort.Experiment.from_dict({"rounds": 1} | keys)
        return sized(experiment, TrainingData(experiment.data), None, is_simulated=True)

    return run


@pytest.mark.parametrize(
    ("targets", "keys", "outputs", "loss"),
    [
        ({"label": ["no", "yes"] * 30}, {}, 2, None),
        ({"label": [1, 2, 3] * 20}, {}, 3, None),
        ({"label": [0, 1, 3] * 20}, {}, 4, None),
        ({"num": [0, 1, 2, 3, 4] * 12}, {"relabel": {"2": 1, "3": 1, "4": 1}}, 2, None),
        ({"label": RANDOM.normal(size=ROWS)}, {}, 1, "mse"),
        ({"price": RANDOM.integers(10**5, 10**6, ROWS)}, {}, 1, "mse"),
        ({"cat": [1, 0] * 30, "dog": [0, 1] * 30}, {"target": ["cat", "dog"]}, 2, None),
        ({"flu": [1, 0] * 30, "cold": [1, 1, 0] * 20}, {"target": ["flu", "cold"]}, 2, "bce"),
        ({"p": RANDOM.normal(size=ROWS), "q": range(ROWS)}, {"target": ["p", "q"]}, 2, "mse"),
    ],
)
def test_the_task_follows_from_the_target(size, targets, keys, outputs, loss):
    model, data = (experiment := size(NUMBERS | targets, **keys)).model, experiment.data
    assert (model.input_shape, model.classes, model.loss and model.loss[0].kind) == ((2,), outputs, loss)
    assert (data.standardize, bool(data.standardize_target)) == (True, loss == "mse")


def test_what_is_stated_stays_and_privacy_measures_nothing(size):
    columns = NUMBERS | {"label": [0, 1] * 30}
    assert size(columns, {"loss": "bce"}).model.classes == 1
    stated = size(columns, {"input_shape": [2]})
    assert (stated.model.classes, stated.data.standardize) == (2, None)
    assert size(columns, privacy={"clip": 1, "noise_multiplier": 1}).data.standardize is None


def test_all_problems_come_at_once_with_lines_that_mend_them(size, caplog):
    caplog.set_level(logging.INFO)
    with pytest.raises(fedort.InputError, match="3 problems") as caught:
        size(PASSENGERS)
    mends = tomllib.loads(str(caught.value).partition("mend them:")[2])
    assert mends == {"target": "Survived", "ignore": ["Fare"], "missing": "mean"}
    experiment = size(PASSENGERS, **mends)
    assert experiment.data.features == ("Sex", "Age", "Port") and experiment.model.input_shape == (6,)
    assert experiment.data.categories == {"Sex": ("female", "male"), "Port": ("C", "Q", "S")}
    assert "leaving out PassengerId, Name" in caplog.text
    assert load_population(experiment.data, classifier(6), 0).size_of("client-0") == 6


def test_a_coordinate_is_not_taken_for_the_target(size):
    columns = {name: RANDOM.normal(size=ROWS) for name in "xyz"} | {"activity": ["sit", "walk"] * 30}
    with pytest.raises(fedort.InputError, match=r'y may be a coordinate.*target = "activity"'):
        size(columns)


@pytest.mark.parametrize(("unseen", "row"), [("zeros", [0, 0]), ("other", [0, 0, 1])])
def test_an_unseen_category_is_counted(unseen, row):
    examples = read(pd.DataFrame({"port": ["S", "c", "X"], "label": [0, 1, 0]}))
    schema = Schema(features=("port",), target=("label",), categories={"port": ("C", "S")}, unseen=unseen)
    assert examples.gather(schema, signature := classifier(len(row))).arrays["x"][2].tolist() == row
    assert f"read as {unseen}: 1 of 3 ('X')" in examples.notes(schema, signature)[-1]


def test_one_hot_columns_name_one_class():
    frame = pd.DataFrame({"a": [1, 2, 3], "cat": [0, 1, 1], "dog": [1, 0, 1]})
    schema = Schema(features=("a",), target=("cat", "dog"))
    assert load(frame[:2], classifier(1), schema=schema).arrays["target"].tolist() == [1, 0]
    with pytest.raises(fedort.InputError, match="row 2, column cat: cat, dog must have exactly one 1"):
        load(frame, classifier(1), schema=schema)


def test_windows_stay_within_a_series_skip_gaps_and_are_held_out_by_time():
    rows = [
        {"house": h, "time": f"2024-03-{day:02}", "load": 100 * h + day}
        for day in range(1, 9)
        for h in (1, 2)
    ]
    rows[1]["load"] = None
    window = Window(length=2, horizon=2, time="time", series="house")
    schema = Schema(features=("load",), target=("load",), window=window, missing="drop")
    data = load(pd.DataFrame(rows[::-1]), regressor(2, 1), schema=schema)
    x, y = data.arrays["x"][..., 0], data.arrays["target"][:, 0]
    assert y.tolist() == [104, 105, 205, 106, 206, 107, 207, 108, 208]
    np.testing.assert_array_equal(x, y[:, None] - [3, 2])
    assert hold_out(data, 0.25, 0, "a")[1].arrays["target"].ravel().tolist() == [108, 208]
    with pytest.raises(fedort.InputError, match=r"data.window.series"):
        load(
            pd.DataFrame(rows),
            regressor(2, 1),
            schema=Schema(features=("load",), target=("load",), window=Window(length=2, time="time")),
        )


@pytest.mark.parametrize(
    "partition", [{"kind": "shards", "per_client": 1}, {"kind": "dirichlet", "alpha": 0.05, "bins": 3}]
)
def test_a_quantity_is_split_with_skew_and_the_same_into_files(tmp_path, partition):
    pd.DataFrame(NUMBERS | {"label": np.arange(ROWS) / 2}).to_csv(tmp_path / "t.csv", index=False)
    settings = validation.convert(
        {"train": tmp_path / "t.csv", "clients": 3, "partition": partition}, DataSettings
    )
    population = load_population(settings, regressor(2), 0)
    write_shares(settings, 0, tmp_path / "sites")
    shares = [population.data_of(client).arrays["target"].ravel() for client in population.clients]
    assert np.ptp([share.mean() for share in shares]) > 10
    for client, share in zip(population.clients, shares, strict=True):
        assert pd.read_csv(tmp_path / "sites" / f"{client}.csv")["label"].tolist() == share.tolist()


def test_a_table_of_pictures(tmp_path):
    (tmp_path / "img").mkdir()
    for at in range(2):
        Image.new("L", (4, 4), 255 * at).save(tmp_path / "img" / f"{at}.png")
    (tmp_path / "t.csv").write_text("id,file,label\n7,img/1.png,0\n8,img\\0.png,1\n")
    settings = DataSettings(train=str(tmp_path / "t.csv"), clients=1)
    arrays = load_population(settings, classifier(1, 2, 2), 0).data_of("client-0").arrays
    np.testing.assert_array_equal(arrays["x"].mean((1, 2, 3)), 1 - arrays["target"])
    (tmp_path / "img" / "0.png").unlink()
    with pytest.raises(fedort.InputError, match="row 3, column file: there is no file"):
        load_population(settings, classifier(1, 2, 2), 0)


def test_cox_s_columns_in_the_wrong_order_are_named():
    signature = Field("x", "float32", (1,)), Field("target", "float32", (2,), True, survival=True)
    with pytest.raises(fedort.InputError, match=r'write target = \["T", "E"\]'):
        load(
            pd.DataFrame({"a": [1], "E": [1], "T": [538]}),
            signature,
            schema=Schema(features=("a",), target=("E", "T")),
        )


def test_labels_in_apostrophes_keep_both(size):
    assert read(size(NUMBERS | {"label": ["'-1'", "'1'"] * 30}).data.train).table.first("label", 1) == [
        "'-1'"
    ]


def test_the_advice_skips_free_text_and_merges_misspelt_labels(size):
    columns = {"size": [1, 2] * 30, "pay": ["low", "low.", "high"] * 20, "name": PASSENGERS["Name"]}
    with pytest.raises(fedort.InputError, match=r'target = "pay"\nrelabel = { "low." = "low" }'):
        size(columns)
