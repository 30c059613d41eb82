import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedort.config.settings import TextFormat
from fedort.core.errors import InputError
from fedort.data.formats import unpacking
from fedort.data.formats.tables.delimited import read_columns
from fedort.data.formats.tables.text_table import escape

CLEAN = "größe,mean area,label\n1.5,1001,café\n-0.25,2.125,tea\n3,1234.5,café\n"
LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("cp1252")),
    "dos end-of-file mark": (CLEAN + "\x1a").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1001", "1.001").replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1001", "1\u202f001"),
    "thousands commas": CLEAN.replace("1001", '"1,001"').replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": "\n".join('"' + row.replace(";", '","') + '"' for row in GERMAN.splitlines()),
    "separator hint": "sep=;\n" + GERMAN,
    "padded quotes": "\n".join(' "' + line.replace(",", '" , "') + '" ' for line in LINES),
    "header spelling": "\n".join([" GRÖßE ,Mean\u00a0 Area,Label\u200b", *LINES[1:]]),
    "title": "Site report, 2024\n\n" + CLEAN,
    "wide title": "Site report, north, draft\n\n" + CLEAN,
    "padded title": "Site report;;\nExported;2024-01-02;\n;;\n" + GERMAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows": "\n".join([LINES[0], *(line + "," for line in LINES[1:])]),
    "index": "\n".join(f"{at - 1 if at else ''},{line}" for at, line in enumerate(LINES)),
    "savetxt": "# " + CLEAN,
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "minus sign": CLEAN.replace("-", "\u2212"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **stated):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_columns(path, TextFormat(**stated))

    return read


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_table(read, way):
    table = read(SAVED[way])
    assert table.names == ["grösse", "mean area", "label"]
    assert table.numbers("Größe").tolist() == [1.5, -0.25, 3]
    assert table.numbers("mean_area").tolist() == [1001, 2.125, 1234.5]
    assert table.text("label") == ["café", "tea", "café"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n1.234;0,5\n", [1234]),
        ("a;b\n1,234;0,5\n", [1.234]),
        ('a,b\n"1,234",0.5\n', [1234]),
        ("a,b\n1.234,5\n", [1.234]),
        ("a\n1,5\n2,25\n", [1.5, 2.25]),
        ("a,tags\n1,x;y\n2,y;z\n", [1, 2]),
        ("a;b, in cm\n1,5;2\n", [1.5]),
        ("a,b,note\n1,2,\n3,4,\n5,6,late\n", [1, 3, 5]),
        ("a,b\nTrue,1\nFALSE,2\n", [1, 0]),
    ],
)
def test_the_rest_of_the_file_settles_what_a_cell_means(read, content, expected):
    assert read(content).numbers("a").tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\na,b\n1,2\n\n,3\n", "row 6, column a: the cell is empty"),
        ("a,b\n1,2\nNA,3\n", "row 3, column a: 'NA' is not a number"),
        ("a,b\n1,2\n5%,3\n", "row 3, column a: '5%' is not a number"),
        ("a,b\n1_0,2\n", "row 2, column a: '1_0' is not a number"),
        ("a,b\n1e999,2\n", "row 2, column a: '1e999' is not a number"),
        ("a;b\n1,234;2\n", "row 2, column a: '1,234' could hold a decimal mark or a thousands"),
        ("a;b\n1.5;2\n1,5;2\n", "row 3, column a: '1,5' is among numbers whose decimal mark is '.'"),
        ("a,b\n1,5,2\n2,5,3\n", "row 2 has 3 cells, but the header in row 1 has 2"),
        ("a,b,c\n1,2,3\n1,2\n4,5,6\n", "row 3 has 2 cells"),
        ('a,b\n1,"x\n2,y\n', "row 2: a quote is left open"),
        ("id,a\np,1\nq,2\nTotal,3\n", "row 4 looks like a total"),
        ("a,a\n1,2\n", "columns 1 and 2 are both named a"),
        ("1.5,2\n3,4\n", "it has no header, so its columns are 1 to 2"),
        ("a:b\n1:2\n", "separate columns with commas"),
        ("aa,b\n1,2\n", "did you mean aa"),
        ("```csv\na,b\n1,2\n3,4\n```\n", "remove the code fence"),
        (b"a,b\n1,\x81\n", "set the experiment's encoding key (on a device, --encoding)"),
        ("a,b\n1,é\n".encode("utf-8-sig") + b"2,\xe9\n", "text that is not in UTF-8"),
        ("\n\n", "the file is empty"),
        (b"a,b\n1,2\0\n", "binary data"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], "damaged or cut short"),
    ],
)
def test_refusals_name_the_place_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=r"t\.csv: ") as error:
        read(content).numbers("a")
    assert message in str(error.value)


def test_empty_cells_can_be_allowed_but_words_cannot(read):
    table = read("a,b\n1,x\n,y\nN/A,z\n")
    np.testing.assert_array_equal(table.numbers("a", allow_empty=True), [1, np.nan, np.nan])
    with pytest.raises(InputError, match="row 2, column b"):
        table.numbers("b", allow_empty=True)


def test_rows_and_encoding_hold_far_into_a_file(read):
    table = read(("a,b\n" + "1,x\n" * 40_000 + "oops,é\n").encode("cp1252"))
    assert table.text("b")[-1] == "é"
    with pytest.raises(InputError, match="row 40002, column a"):
        table.numbers("a")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_a_short_file_with_one_accented_cell(read, encoding, end):
    for word in ["é", "café", "Größe", "señor", "São", "€", "£5", "°C", "½", "œuf", "“x”", "Ærø", "Š"]:
        assert read(f"BMI\tlabel\n0.61\t{word}{end}".encode(encoding)).text("label") == [word]


@pytest.mark.parametrize(
    ("encoding", "word"), [("gbk", "北京"), ("shift_jis", "東京"), ("cp1250", "Łódź"), ("cp1251", "Москва")]
)
def test_a_stated_encoding_is_used(read, encoding, word):
    table = read(f"a,{word}\n1,{word}\n".encode(encoding), encoding=encoding)
    assert table.text(word) == [word] and encoding in table.form


def test_a_stated_encoding_allows_a_bom_and_no_other_text(read):
    assert read('"a","b"\n1,2\n'.encode("utf-8-sig"), encoding="utf-8").headings == ["a", "b"]
    with pytest.raises(InputError, match=r"text that is not in utf-8; .* or correct the"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")


def test_a_stated_decimal_mark_or_separator_settles_what_the_file_cannot(read):
    assert read("a;b\n1,234;2\n", decimal=",").numbers("a").tolist() == [1.234]
    assert read("a;b\n1,234;2\n", decimal=".").numbers("a").tolist() == [1234]
    assert read("a;b\n1.234;2\n", decimal=",").numbers("a").tolist() == [1234]
    with pytest.raises(
        InputError, match=r"row 2, column a: '1\.5' is among numbers whose decimal mark is ','"
    ):
        read("a;b\n1.5;2\n", decimal=",").numbers("a")
    assert read("a|b,c\n1|2,3\n").headings == ["a", "b,c"]
    assert read("a|b,c\n1|2,3\n", separator=",").headings == ["a|b", "c"]
    assert read("a\tb\n1\t2\n", separator="tab").headings == ["a", "b"]


def test_a_gzip_bomb_is_refused(read):
    with pytest.raises(InputError, match="decompression bomb"):
        read(gzip.compress(b"0,0\n" * 2**18) * (unpacking.FREE_BYTES // 2**20 + 1))


WORDS = st.text("ab ,;\t|\"'=-\né", min_size=1, max_size=6).map(lambda word: f"{word}z".strip())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), WORDS), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_a_csv_writer_saves_is_read_back(tmp_path_factory, rows, separator, quoting, encoding):
    assume(
        not any(separator == "\t" and "\n" in word and "\t" in word for _, word in rows)
    )  # two rows of TSV
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([("x", "word"), *((x, escape(word)) for x, word in rows)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    table = read_columns(path)
    assert table.numbers("x").tolist() == [x for x, _ in rows]
    assert [word.replace(" ", "") for word in table.text("word")] == [w.replace(" ", "") for _, w in rows]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40) | st.text('a1.,;\t"\n\r -', max_size=40).map(str.encode))
def test_any_bytes_give_a_table_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_bytes(content)
    try:
        table = read_columns(path)
        assert all(len(table.numbers(name, allow_empty=True)) == len(table) for name in table.names)
    except InputError as error:
        assert str(error).startswith(str(path))


ODD_CELLS = [
    "-0",
    "",
    "NA",
    "007",
    "1e3",
    "true",
    "null",
    "1.234",
    "1,234",
    "2,5",
    '"4"',
    "[1]",
    " 5 ",
    "é",
    "9" * 25,
]


@pytest.mark.parametrize("seed", range(12))
def test_a_long_table_s_numbers_are_those_of_its_text(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("fedort.data.formats.tables.text_table._TEXT_ROWS", 40)
    monkeypatch.setattr("fedort.data.formats.tables.delimited._CHUNK", 400)
    random, (separator, mark) = np.random.default_rng(seed), [",.", ";,", "\t."][seed % 3]
    cells = np.char.replace(random.normal(size=(400, 7)).round(seed % 2 * 4).astype(str), ".", mark).astype(
        object
    )
    cells[:, :4] = random.integers(-50, 50, (400, 4)).astype(str) if seed % 2 == 0 else cells[:, :4]
    cells[:, 4 + seed % 3] = random.choice(["ja", '"nü"'], 400)
    for odd in random.choice([cell for cell in ODD_CELLS if separator not in cell], 3):
        cells[random.integers(100, 400), random.integers(7)] = odd
    lines = map(separator.join, [list("abcdefg"), *cells])
    (path := tmp_path / "t.csv").write_text("\r\n".join(lines), encoding="utf-8", newline="")

    def outcome(table, name):
        try:
            return table.numbers(name, allow_empty=True).tobytes()
        except InputError as error:
            return str(error)

    quick, plain = read_columns(path), read_columns(path, as_text=True)
    assert any(isinstance(block, np.ndarray) for block in quick._columns[0] + quick._columns[1])
    for name in "abcdefg":
        assert outcome(quick, name) == outcome(plain, name)
    assert [quick.text(name) for name in "abcdefg"] == [plain.text(name) for name in "abcdefg"]
