"""Reading a grid, and naming its points."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fedort
from fedort.cli.sweeps import sweep
from fedort.sweeping.grid import Point, expand


def parse(*options):
    return sweep.make_context("sweep", ["experiment.toml", "-o", "folder", *options]).params


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1, .5,1e-3", [0.1, 0.5, 0.001]),
        ("fedavg,it's/a.npz,true", ["fedavg", "it's/a.npz", True]),
        ('[],["a,]", "b"],[[1,2],[3]]', [[], ["a,]", "b"], [[1, 2], [3]]]),
        ('iid,{kind="dirichlet", alpha=0.5}', ["iid", {"kind": "dirichlet", "alpha": 0.5}]),
        ("'a,b',\"\"", ["a,b", ""]),
    ],
)
def test_values_are_toml(text, values):
    assert parse("--grid", f"key={text}")["grid"] == {"key": values}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--grid=local.lr", "write KEY=V1,V2"),
        ("--grid=local.lr=0.1,", "a value is missing"),
        ("--grid=strategy={name=fedavg}", "needs quotes"),
        ("--seeds=0,-1", "whole numbers"),
    ],
)
def test_malformed_options(option, cause):
    with pytest.raises(fedort.InputError, match=cause):
        parse(option)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": {"local.lrr": [1]}}, "did you mean lr"),
        ({"grid": {"local.lr": 0.1}}, "expected a list"),
        ({"grid": {"local.lr": []}}, "at least one"),
        ({"grid": {"local.lr": [1, 1.0]}}, "given twice"),
        ({"grid": {"strategy": ["fedprox", {"name": "fedprox", "mu": 0.01}]}}, "the same experiment"),
        ({"grid": {"strategy": ["fedavg", {"name": "krum", "byzantine": 1}]}}, "with strategy=.name=krum"),
        ({"grid": {"data.test": ["test.npz", "tset.npz"]}}, "tset.npz: No such file"),
        ({"grid": {"data.clients": [2, 401]}, "overrides": {"data.train": "pooled.npz"}}, "too few"),
        ({"grid": {"seed": [1, 2]}}, "give seeds"),
        ({"seeds": [0, -1]}, "seed"),
        ({"grid": {"local.lr": [1]}, "overrides": {"local.lr": 2}}, "both set and swept"),
        ({"grid": {"rounds": range(1, 200)}, "seeds": range(200)}, "39,800 runs"),
    ],
)
def test_a_bad_grid_leaves_nothing(experiment_file, tmp_path, options, cause):
    with pytest.raises(fedort.InputError, match=cause):
        fedort.sweep(experiment_file, tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_a_key_goes_inside_a_whole_table(experiment_file):
    experiment = fedort.Experiment.load(experiment_file)
    points = expand(experiment, {"local.lr": [1, 2], "local": [{"steps": 5}]}, None, {"local.batch_size": 3})
    locals_ = [point.experiments[0].local for point in points]
    assert [(local.lr, local.steps, local.batch_size) for local in locals_] == [(1, 5, 3), (2, 5, 3)]
    assert points[0].values["local"] == {"steps": 5}


SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@settings(max_examples=25)
@given(
    st.lists(SCALARS | st.lists(SCALARS, max_size=2), unique_by=lambda value: repr(value).replace(".0", ""))
)
@example(
    ["a/b", "a_b", "A_b", "../..", "1", 1, "true", True, "x" * 300, "x" * 301, {"k": 1}, "k_1", "a,key=b"]
)
def test_folder_names_are_safe_and_distinct(values):
    names = [Point({"key": value}, []).name for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(re.fullmatch(r"key=[\w.+~-]{1,120}", name, re.ASCII) for name in names)


def test_no_folder_s_name_ends_in_a_dot_which_windows_would_drop():
    assert Point({"key": "a.b"}, []).name == "key=a.b"
    assert re.fullmatch(r"key=a~\w+", Point({"key": "a."}, []).name)
