"""Tables without a header, with spaces or plain quotes, in workbooks and in JSON."""

import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedort
from fedort.config.settings import DataSettings, Schema, TextFormat
from fedort.data import numerals
from fedort.data.formats.tables import delimited
from fedort.data.loading import load
from fedort.data.sources import read, read_sites
from tests.support.data import classifier, load_population


@pytest.fixture
def table(tmp_path):
    def write(content, name="t.csv", **stated):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(tmp_path / name, text_format=TextFormat(**stated)).table

    return write


def cells(table):
    return {name: table.text(name) for name in table.headings}


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5,1\n-2,0.5,0\n0.9,1,1\n",
        "5.1,3.5,setosa\n4.9,3,setosa\n7,3.2,versicolor\n",
        "63,?,1\n67,1.5,2\n37,?,0\n",
        "x,s,p\nx,y,e\nb,s,p\n",
        "1,5;2,5;1\n0,5;3,25;0\n7;8,5;1\n",
        "1,2,\n3,4,5\n6,7,8\n",
        "AAT  0.49  cp\nACEA 0.07  cp\nACEK 0.56  im\n",
    ],
)
def test_a_first_row_of_data_is_not_taken_for_names(table, text):
    for stated in {}, {"header": False}:
        assert (len(found := table(text, **stated)), found.headings) == (3, ["1", "2", "3"])


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", "400,402,label", "a,b,c"])
def test_numbers_may_be_names(table, header):
    assert table(f"{header}\n5,3.5,1\n2,0.5,0\n").headings == header.split(",")


def test_stated_columns_and_headers(table):
    names = ("age", "sex", "num")
    assert cells(table("63,1,0\n", columns=names)) == {"age": ["63"], "sex": ["1"], "num": ["0"]}
    assert cells(table("num,Age,sex\n0,63,1\n", columns=names, header=False))["Age"] == ["63"]
    assert cells(table("a,b,c\n63,1,0\n", columns=names, header=True))["age"] == ["63"]
    assert cells(table("X1,X2\nage,sex\n63,1\n", header=2)) == {"age": ["63"], "sex": ["1"]}
    assert table("7,3\n63,1\n5,2\n", header=True).headings == ["7", "3"]
    with pytest.raises(fedort.InputError, match=r"it has 2 columns, and .*columns.* names 3"):
        table("63,1\n", columns=names)


@pytest.mark.parametrize(
    "text",
    [
        'a b c\n1.5 2 "x y"\n-3 4 z\n',
        '  a    b  c  \r\n 1.5   2  "x y"\r\n  -3   4  z\r\n',
        'a\tb\tc\n1.5\t\t2\t"x y"\n-3\t4\tz\n',
    ],
)
def test_spaces_separate(table, text):
    assert cells(table(text)) == {"a": ["1.5", "-3"], "b": ["2", "4"], "c": ["x y", "z"]}


def test_quotes_in_tsv_are_text_unless_they_enclose_a_cell(table):
    texts = ['"Win" now', '"open', 'a 5" nail', 'closed"']
    assert table("text\tn\n" + "".join(f"{text}\t1\n" for text in texts)).text("text") == texts
    assert table('"text"\t"n"\n"a ""b"""\t1\n').text("text") == ['a "b"']
    assert table('n\ttext\n1\t"two\nlines"\n2\t"a\ttab"\n').text("text") == ["two\nlines", "a\ttab"]


@pytest.mark.parametrize(
    ("word", "encoding"), [("阳性", "gbk"), ("男", "gbk"), ("陽性", "big5"), ("Да", "cp1251")]
)
def test_another_script_s_code_page_is_asked_for(table, word, encoding):
    content = f"a,label\n1,{word}\n2,{word}\n".encode(encoding)
    with pytest.raises(fedort.InputError, match="encoding"):
        table(content)
    assert table(content, encoding=encoding).text("label") == [word] * 2


def test_infinity_and_error_values_are_missing(table):
    found = table(
        "a,b\n" + "".join(f"{cell},1\n" for cell in ("Infinity", "-inf", "#DIV/0!", "#VALUE!", "1e999", "2"))
    )
    np.testing.assert_array_equal(found.numbers("a", allow_empty=True), [np.nan] * 5 + [2])


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**30), 10**30), min_size=1)
)
def test_the_quick_parser_is_exact(values):
    assert numerals.parse_plain("\0".join(map(repr, values)), ".").tolist() == list(map(float, values))


CELLS = st.sampled_from(
    ["1", "2.5", "", " ", " x ", "a b", '"q"', '""', '"a,b"', '"l\nm"', '"i""j"', 'k"l', "'=1"]
)


@given(
    st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=30),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 40),
)
@settings(max_examples=150)
def test_the_quick_splitter_reads_what_the_parser_does(tmp_path_factory, rows, end, chunk):
    path = tmp_path_factory.getbasetemp() / "splitting.csv"
    path.write_bytes("".join(",".join(row) + end for row in ["abc", "123", *rows]).encode())
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_CHUNK", chunk)
        patch.setattr(delimited, "_LEAST_ROWS", 0)
        for _ in range(2):
            table = delimited.read_columns(path, TextFormat(separator=",", header=1))
            found.append((cells(table), [table.row_number(row) for row in range(len(table))]))
            patch.setattr("fedort.data.formats.tables.dialect.split_columns", lambda *_: None)
    assert found[0] == found[1]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_titles_notes_and_errors(tmp_path):
    rows = [
        [],
        [None, "Ward 7"],
        [],
        [None, "age", "dose", "label"],
        [None, 63, 1.234, "yes"],
        [None, 40, "#DIV/0!", True],
        [],
        [None, "Source: us"],
    ]
    found = read(write_workbook(tmp_path / "t.xlsx", Notes=[["Read me"]], Data=rows)).table
    assert (found.headings, found.text("age"), found.row_number(1)) == (
        ["age", "dose", "label"],
        ["63", "40"],
        6,
    )
    np.testing.assert_array_equal(found.numbers("dose", allow_empty=True), [1.234, np.nan])


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", First=[["a", "b"], [1, 2]], Second=[["c", "d"], [3, 4]])
    with pytest.raises(fedort.InputError, match=r"2 of its sheets hold tables.*'First', 'Second'"):
        read(path)
    for sheet in "second", 2:
        assert read(path, text_format=TextFormat(sheet=sheet)).table.headings == ["c", "d"]


def test_a_far_cell_or_damage_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "a", 1
    book.save(tmp_path / "far.xlsx")
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "far.xlsx").read_bytes()[:900])
    for name, cause in ("far", "1,048,576 rows of 16,384 columns"), ("cut", "damaged"):
        with pytest.raises(fedort.InputError, match=cause):
            read(tmp_path / f"{name}.xlsx")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", '\ufeff{"a": 1, "v": {"b": 2}}\r\n\r\n{"v": {"b": NaN}}\r\n'),
        ("t.json", '[{"a": 1, "v.b": 2},\n {"a": null, "v.b": null}]'),
        ("t.json", '{"a": [1, null], "v.b": [2, "NA"]}'),
    ],
)
def test_json(table, name, text):
    found = table(text, name)
    np.testing.assert_array_equal(
        [found.numbers(n, allow_empty=True) for n in ("a", "v.b")], [[1, np.nan], [2, np.nan]]
    )


def test_bad_json_names_its_line(table):
    with pytest.raises(fedort.InputError, match="line 2, character 7"):
        table('{"a": 1}\n{"a": }\n', "t.jsonl")
    with pytest.raises(fedort.InputError, match="row 3, column a: 'x' is not a number"):
        table('{"a": 1}\n\n{"a": "x"}\n', "t.jsonl").numbers("a")


def test_leaf_s_users_are_the_clients(tmp_path):
    for at, users in enumerate([{"f1": 2, "f2": 1}, {"f3": 3}]):
        own = {user: {"x": [[0.5] * 4] * count, "y": [1] * count} for user, count in users.items()}
        (tmp_path / f"all_data_{at}.json").write_text(json.dumps({"users": list(users), "user_data": own}))
    population = load_population(DataSettings(train=str(tmp_path)), classifier(1, 2, 2), 0)
    assert {client: population.size_of(client) for client in population.clients} == {
        "f1": 2,
        "f2": 1,
        "f3": 3,
    }


@pytest.mark.parametrize("form", ["{split}_images {split}_labels", "x_{split} y_{split}"])
def test_an_archive_with_both_splits(tmp_path, form):
    arrays = {}
    for split, count in ("train", 5), ("test", 3):
        arrays |= zip(
            form.format(split=split).split(), (np.ones((count, 2)), np.ones((count, 1), int)), strict=True
        )
    np.savez(tmp_path / "set.npz", **arrays)
    x, y = form.format(split="train").split()
    for schema in Schema(), Schema(features=(x,), target=(y,)):
        assert [
            len(load(tmp_path / "set.npz", classifier(2), s, schema=schema)) for s in ("train", "test")
        ] == [5, 3]


def test_notes_in_a_folder_of_clients_are_no_client(tmp_path):
    for name in "north.csv", "south.txt", "processed.west.data":
        (tmp_path / name).write_text("a,b,label\n1,2,0\n")
    (tmp_path / "about.txt").write_text("These sites, in 2024,\nwere chosen by lot.\n")
    write_workbook(tmp_path / "east.xlsx", Data=[["a", "b", "label"], [1, 2, 0]])
    assert list(read_sites(tmp_path, TextFormat())) == ["east", "north", "processed.west", "south"]
