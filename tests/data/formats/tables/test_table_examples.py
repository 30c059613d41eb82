import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedort import InputError
from fedort.core.signature import Field
from fedort.data.loading import gather, load
from fedort.data.sources import read
from tests.support.data import arrays, classifier, inferred, lists, regressor, schema

TWO = classifier(2)
NAMED = {"features": ["a", "b"], "target": "kind", "classes": ["cat", "dog"]}
EXPECTED = ([[1, 2.5], [3, 4]], [1, 0])
FRAME = pd.DataFrame({"id": ["p", "q"], "B": [2.5, 4], "kind": ["dog", "cat"], "a": [1, 3]})


@pytest.fixture
def table(tmp_path):
    def write(text, name="t.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_columns_are_matched_by_name_and_classes_by_their_place_in_the_schema(table):
    assert lists(table("Kind,id,b,A\n DOG ,p,2.5,1\ncat,q,4,3\n"), TWO, **NAMED) == EXPECTED
    assert lists(table("a,b,kind\n1,2,dog\n"), TWO, **NAMED)[1] == [1]


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.convert_dtypes().astype({"kind": "category"}),
        pa.table(FRAME),
        FRAME.to_dict("records"),
        FRAME.to_dict("list"),
        (FRAME[["B", "a"]], FRAME["kind"].to_numpy()),
    ],
    ids=["pandas", "nullable", "arrow", "rows", "columns", "pair"],
)
def test_tables_in_memory(source):
    assert lists(source, TWO, **NAMED) == EXPECTED


def test_parquet_in_several_row_groups_with_an_index(tmp_path):
    FRAME.drop(columns="id").set_axis([7, 3]).to_parquet(tmp_path / "t.parquet", row_group_size=1)
    assert lists(tmp_path / "t.parquet", TWO, **NAMED) == EXPECTED
    assert inferred(TWO, tmp_path / "t.parquet", target="kind").features == ("B", "a")


def test_parquet_columns_of_lists_feed_the_inputs_of_their_names(tmp_path):
    columns = {"mask": [[1, 0], [1, 1]], "ids": [[5, 0], [7, 9]], "label": [0, 1]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    signature = (Field("ids", "int64", (None,), False, 0, 9), Field("mask", "int64", (None,)), TWO[1])
    assert lists(tmp_path / "t.parquet", signature) == (columns["ids"], columns["mask"], [0, 1])
    pq.write_table(pa.table(columns | {"ids": [[5, 0], [7]]}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="row 1, column ids: the cell has shape"):
        lists(tmp_path / "t.parquet", signature)


def test_parquet_nulls_damage_and_bombs(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"a": [1, None], "b": [1, 2], "kind": ["cat", None]}), path)
    with pytest.raises(InputError, match=r"t\.parquet: row 1, column a: the cell is empty"):
        lists(path, TWO, **NAMED)
    assert lists(path, TWO, **NAMED, missing="drop") == ([[1, 1]], [0])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="not a Parquet file"):
        read(path)
    zeros = pa.table({"a": pa.chunked_array([pa.nulls(2**20, pa.int8())] * 70)})
    pq.write_table(zeros, path, row_group_size=2**26)
    with pytest.raises(InputError, match="decompression bomb"):
        read(path)


@pytest.mark.parametrize(
    ("labels", "count", "classes", "numbers"),
    [
        (["1.0", "0.0"], 2, None, [1, 0]),
        (["2", "2"], 3, None, [2, 2]),
        (["TRUE", "false"], 2, None, [1, 0]),
        (["10", "2", "2.0"], 2, ("2", "10"), [1, 0, 0]),
        (["-1", "1"], 2, ("-1", "1"), [0, 1]),
        (["dog", "Cat", "cat", "cat"], 2, ("cat", "dog"), [1, 0, 0, 0]),
        (["a", "A", "b"], 3, ("A", "a", "b"), [1, 0, 2]),
        (["None", "mild", "severe"], 3, ("mild", "None", "severe"), [1, 0, 2]),
    ],
)
def test_classes_are_inferred_from_the_labels(table, labels, count, classes, numbers):
    path = table("a,label\n" + "".join(f"1,{label}\n" for label in labels))
    signature = classifier(1, classes=count)
    assert inferred(signature, path).classes == classes
    assert lists(path, signature)[1] == numbers


def test_a_schema_is_inferred_from_all_sites_or_else_as_a_server_would(table):
    north, south = table("b,extra,a,kind\n1,2,3,dog\n", "n.csv"), table("kind,A,B\ncat,1,2\n", "s.csv")
    both = inferred(TWO, north, south)
    assert (both.features, both.target, both.classes) == (("b", "a"), ("kind",), ("cat", "dog"))
    test = table("a,b,kind\n1,2,cat\n1,2,dog\n")
    assert inferred(TWO, north, south, test=test) == inferred(TWO, test=test)
    with pytest.raises(InputError, match=r"the labels are dog, and the model has 2 classes; name them all"):
        inferred(TWO, test=north)


def test_a_site_never_guesses_its_own_columns(table):
    with pytest.raises(InputError, match=r"gives no data\.features"):
        load(table("a,b,y\n1,2,0\n"), TWO, schema=schema(target="y"))


def test_regression_binary_targets_and_pictures_as_rows(table):
    path = table("a,b,c,d,y,z\n1,2,3,4,0.5,no\n5,6,7,8,1.5,yes\n")
    assert lists(path, regressor(1, outputs=2), features="a", target=["y", "d"])[1] == [[0.5, 4], [1.5, 8]]
    binary = (Field("x", "float32", (1, 2, 2)), Field("target", "float32", (1,), True, 0, 1))
    x, y = lists(path, binary, ignore="y")
    assert (x[1], y) == ([[[5, 6], [7, 8]]], [[0], [1]])


GAPS = "a,sex,y\n1,F,0\n,m,1\n5,NA,1\n"


@pytest.mark.parametrize(
    ("keys", "x", "note"),
    [
        ({"missing": "drop"}, [[1, 1, 0]], "rows dropped for a missing value: 2 of 3"),
        ({"missing": -1}, [[1, 1, 0], [-1, 0, 1], [5, 0, 0]], "missing values filled in: 2"),
        ({"missing": "mean", "mean": [3, 0.5, 0.5]}, [[-2, 0.5, -0.5], [0, -0.5, 0.5], [2, 0, 0]], "in: 2"),
    ],
)
def test_policies_for_missing_values_are_applied_and_reported(table, caplog, keys, x, note):
    keys, signature = keys | {"categories": {"Sex": ["F", "M"]}}, classifier(3)
    assert lists(table(GAPS), signature, **keys)[0] == x
    with caplog.at_level(logging.INFO, "fedort"):
        gather(read(table(GAPS)), inferred(signature, table(GAPS), **keys), signature, 0)
    assert note in caplog.text


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("a,b,y\n1,2,0\n1,,1\n", {}, "row 3, column b: the cell is empty; fill it in, or set data.missing"),
        ("a,b,y\n1,2,0\n1,2,\n", {}, "row 3, column y: the cell is empty"),
        ("a,b,y\n1,2,0\n1,x,1\n", {"missing": "drop"}, "row 3, column b: 'x' is not a number"),
        ("a,b,y\n1,,0\n", {"missing": "drop"}, "every row has a missing value"),
        (
            "a,b,y\n1,,cat\n1,2,cow\n",
            {"missing": "drop", "classes": ["cat", "dog"]},
            "row 3, column y: 'cow'",
        ),
        ("a,b,y\n1,F,0\n1,M,1\n", {}, "the columns give 3 (a, b = F, b = M)"),
        (
            "a,y\nX,0\n",
            {"categories": {"a": ["F", "M"]}, "unseen": "refuse"},
            "row 2, column a: 'X' is not one of its data.cat",
        ),
        ("a,b,y\n1,1e39,0\n", {}, "row 2, column b: it has 1e+39: that does not fit in float32"),
        ("a,b,y\n1,2,0\n", {"classes": ["cat", "dog"]}, "'0' is not one of data.classes: cat, dog"),
        ("a,b,y\n" + "1,2,cat\n1,2,dog\n" * 2 + "1,2,dgo\n", {}, "row 6, column y: 'dgo' is the rarest of 3"),
        ("c,a,b,y\n1,1,2,0\n", {}, "takes 2 values, and the columns give 3 (c, a, b)"),
        ("5.1,3.5,cat\n4.9,3,dog\n", {"target": "y"}, "it has no header"),
        ("a,b,y\n" + "".join(f"1,2,{y}\n" for y in range(30)), {}, 'set model.loss = "mse"'),
        ("a,b,y\n", {}, "the table has no rows"),
        ("a,b,label\n1,2,0\n", {"target": "lable"}, "no column named lable; did you mean label?"),
        ("a,b,y\n1,2,0\n", {"features": ["a", "Y"], "target": "y"}, "name the column Y twice"),
        ("a,b,y\n1,2,0\n", {"classes": [1, 1.0]}, "data.classes has 1 twice"),
        ("a,b,y\n1,2,0\n", {"classes": [0, 1, 2]}, "names 3 classes, and the model has 2"),
        ("a,b,y\n1,2,0\n", {"mean": [1, 2, 3]}, "data.mean has 3 values, and the model has 2"),
    ],
)
def test_refusals(table, text, keys, message):
    with pytest.raises(InputError) as error:
        lists(table(text), TWO, **keys)
    assert message in str(error.value)


def test_a_feature_far_from_zero_is_centred_before_it_is_rounded(table):
    x, _ = arrays(table("t,y\n1700000001,0\n1700000003,1\n"), classifier(1), mean=1700000002, std=0.5)
    np.testing.assert_array_equal(x, np.float32([[-2], [2]]), strict=True)
