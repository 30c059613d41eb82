"""A tab and a Python device that are given the same data get the same arrays, or both refuse it."""

import json
import random
import re
import subprocess
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fedort.config.settings import Schema, TextFormat
from fedort.core.errors import InputError
from fedort.core.signature import Field
from fedort.data.queries import read_query
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.private_statistics import noisy_sums
from fedort.data.schema.statistics import Moments, measure, standardized
from fedort.data.sources import read
from fedort.rounds.messages import NoisyMoments

pytestmark = pytest.mark.web

DRIVER = Path(__file__).parents[2] / "client/web/test/data/driver.ts"
TYPES = {"float32": "Float32Array", "int64": "BigInt64Array", "int32": "Int32Array", "bool": "Uint8Array"}


def inputs(*shape, name="x", dtype="float32", **keys):
    return Field(name, dtype, shape, **keys)


def classes(count):
    return Field("target", "int64", (), target=True, low=0, high=count - 1)


def quantities(*shape, **keys):
    return Field("target", "float32", shape, target=True, **keys)


CLEAN = """age,Größe,ward,outcome
61,1.75,north,well
47,1.6,South,ill
35,1.825,"east, new",well
72,1.5,north,ill
58,1.91,south,well
29,1.68,north,ill
"""
KEYS = {
    "features": ["age", "größe", "ward"],
    "target": ["outcome"],
    "classes": ["well", "ill"],
    "categories": {"ward": ["north", "south", "east, new"]},
}
BODY = CLEAN.partition("\n")[2]
NAMES = ["age", "Größe", "ward", "outcome"]


def separated(separator):
    return re.sub(",(?! )", separator, CLEAN)


@dataclass
class Case:
    """Data, as a file's content or rows or arrays, and how a run would have it read."""

    data: object
    keys: dict = field(default_factory=lambda: KEYS)
    signature: tuple = (inputs(5), classes(2))
    saved: dict = field(default_factory=dict)
    bounds: NoisyMoments | None = None
    query: bool = False


def in_python(case, source, job):
    schema, saved = msgspec.convert(case.keys, Schema), msgspec.convert(case.saved, TextFormat)
    job |= {"schema": msgspec.json.encode(schema).decode(), "format": msgspec.json.encode(saved).decode()}
    signature, result = case.signature, {}
    if case.query:
        return {"arrays": read_query(source, schema, signature[:1], saved).arrays}
    raw = read(source, text_format=saved).gather(schema, signature)
    if schema.awaits_statistics:
        result["moments"] = measure(raw, schema, signature)
        if terms := case.bounds:
            job["bounds"] = {"lows": terms.lows, "highs": terms.highs, "byExample": terms.by_example}
            result["bounded"] = noisy_sums(raw, schema, signature, terms, lambda n, *_: np.zeros(n), "a")
        schema = standardized(schema, signature, measure(raw, schema, signature, least=1))
        job["final"] = msgspec.json.encode(schema).decode()
    return result | {"arrays": preprocess(raw, schema, signature).arrays}


def read_both(cases, folder):
    """For each case, what Python read or its error, and what the JavaScript reader printed."""
    jobs, expected = [], []
    for at, case in enumerate(cases):
        source, job = case.data, {"signature": case.signature, "query": case.query}
        if isinstance(source, str | bytes):
            source = folder / f"{at}.csv"
            source.write_bytes(case.data.encode() if isinstance(case.data, str) else case.data)
            job["file"] = str(source)
        elif isinstance(source, dict):
            job["arrays"] = {
                name: {"values": array.ravel().tolist(), "shape": array.shape, "dtype": array.dtype.name}
                for name, array in source.items()
            }
        else:
            job["rows"] = source
        try:
            expected.append(in_python(case, source, job))
        except InputError as error:
            expected.append(error)
        jobs.append(job)
    done = subprocess.run(["node", DRIVER], input=msgspec.json.encode(jobs), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return list(zip(expected, json.loads(done.stdout), strict=True))


def assert_same(python, tab):
    assert not isinstance(python, InputError), python
    assert "error" not in tab, tab
    assert {array["name"] for array in tab["arrays"]} == python["arrays"].keys()
    for array in tab["arrays"]:
        wanted = python["arrays"][array["name"]]
        assert (array["type"], tuple(array["shape"])) == (TYPES[wanted.dtype.name], wanted.shape)
        assert array["values"] == wanted.ravel().tolist()
    if "moments" in python:
        own = Moments(**{name: np.array(values, float) for name, values in tab["moments"].items()})
        for name, values in vars(own).items():  # sums in another order differ in their last digits
            np.testing.assert_allclose(values, getattr(python["moments"], name), rtol=1e-12, atol=1e-12)
        assert [*map(Fraction, tab["fractions"])] == own.as_sums().tolist()
    if "bounded" in python:
        np.testing.assert_allclose(tab["bounded"], python["bounded"], rtol=1e-12, atol=1e-12)


AS_SAVED = {
    "clean": Case(CLEAN),
    "BOM and CRLF": Case(CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
    "CR": Case(CLEAN.replace("\n", "\r")),
    "mixed line ends": Case(CLEAN.replace("\n", "\r\n", 3).rstrip()),
    "UTF-16": Case(separated("\t").encode("utf-16")),
    "big-endian UTF-16": Case(f"\ufeff{CLEAN}".encode("utf-16-be")),
    "Windows-1252": Case(CLEAN.encode("cp1252"), saved={"encoding": "cp1252"}),
    "Mac Roman": Case(CLEAN.encode("mac_roman"), saved={"encoding": "mac_roman"}),
    "decimal commas": Case(separated(";").replace(".", ",")),
    "quoted decimal commas": Case(re.sub(r"1\.(\d+)", r'"1,\1"', CLEAN)),
    "bars": Case(separated("|")),
    "spaces": Case(separated("   ")),
    "padding": Case(separated(" , ")),
    "sep=": Case("sep=;\n" + separated(";")),
    "titles and blank rows": Case("Ward report\n\n" + CLEAN.replace("\n", "\n\n,,,\n")),
    "trailing separators": Case(CLEAN.replace("\n", ",,\n")),
    "an index": Case("".join(f"{at or ''},{line}\n" for at, line in enumerate(CLEAN.splitlines()))),
    "other spellings": Case(CLEAN.replace("age,Größe", " A_ge ,GRO\u0308SSE").replace("ill", "ILL\u200b")),
    "other digits": Case(CLEAN.replace("61", "６１").replace("47", "٤٧").replace("35", "+3.5e1")),
    "no header": Case(BODY, saved={"columns": NAMES}),
    "a header after all": Case(CLEAN, saved={"columns": NAMES}),
    "a stated header": Case("a,b,c,d\n" + CLEAN, saved={"header": 2, "separator": ","}),
    "DOS's end": Case(CLEAN + "\x1a"),
}

GAPS = CLEAN.replace("47", "NA").replace("72,1.5,north", "72,,").replace("south,well", "south,")
SERIES = "site,when,load,heat\n" + "".join(
    f"{'ba'[at % 2]},2024-03-{at * 7 % 23 + 1:02} 10:30{'+02:00' * (at % 3 == 0)},{at}.5,{at * at % 7}\n"
    for at in range(23)
)
FORECAST = {"features": ["load", "heat"], "target": ["load"]}
WINDOW = {"length": 3, "horizon": 2, "steps": 2, "stride": 2, "time": "when", "series": "site"}
PAIR = {"features": ["a"], "target": ["b", "c"]}
RANDOM = np.random.default_rng(0)
PIXELS, LABELS = RANDOM.integers(0, 256, (6, 3, 4, 2), np.uint8), np.array([0, 1, 2, 2, 1, 0])
TOKENS = (
    inputs(None, name="ids", dtype="int64", low=0, high=9),
    inputs(None, name="mask", dtype="bool"),
    Field("target", "int64", (None,), target=True, low=0, high=9, ignored=-100),
)
IDS = {"ids": LABELS.reshape(2, 3), "mask": np.ones((2, 3)), "labels": np.array([[1, -100, 3], [4, 5, 9]])}
MEASURED = KEYS | {"standardize": True, "missing": "mean"}

READ = {
    **{f"missing = {way}": Case(GAPS, KEYS | {"missing": way}) for way in ("drop", -1.5)},
    "missing = mean": Case(GAPS, MEASURED),
    "too few to measure": Case(CLEAN.partition("58")[0], MEASURED),
    "by site": Case(GAPS, MEASURED | {"standardize": "site"}),
    "stated statistics": Case(CLEAN, KEYS | {"scale": 0.1, "mean": [1, 2, 3, 4, 5], "std": [3]}),
    **{
        f"bounded sums, by example: {each}": Case(
            GAPS, MEASURED, bounds=NoisyMoments((40, 1, 0, 0, 0), (70, 2, 1, 1, 1), each, 0)
        )
        for each in (True, False)
    },
    "unseen as zeros": Case(CLEAN.replace("South", "west")),
    "unseen as other": Case(CLEAN.replace("South", "w"), KEYS | {"unseen": "other"}, (inputs(6), classes(2))),
    "relabel": Case(CLEAN.replace("ill", "2.0", 1), KEYS | {"relabel": {"2": "ill", "constructor": "ill"}}),
    "classes that differ in case": Case(CLEAN.replace("ill", "Well"), KEYS | {"classes": ["Well", "well"]}),
    "truth values": Case(
        CLEAN.replace("well", "TRUE").replace("ill", "0"), KEYS | {"classes": [False, True]}
    ),
    "thousands": Case('a,b,c\n"1,234.5",1,0\n"2,000",0,1\n1\'000,0,1\n', PAIR, (inputs(1), classes(2))),
    "survival": Case("a,b,c\n1,2.5,0\n2,7,1\n", PAIR, (inputs(1), quantities(2, survival=True))),
    "two inputs": Case(
        "a,b,c\n1,2.5,0\n2,7,1\n",
        {"features": ["a", "b"], "target": ["c"]},
        (inputs(dtype="int32"), inputs(1, name="z"), quantities(1, low=0, high=1)),
    ),
    "numbered columns": Case(
        "5,2.5,0\n2,7,1\n", {"features": ["2", "1"], "target": ["3"]}, (inputs(2), classes(2))
    ),
    "windows": Case(
        SERIES,
        FORECAST | {"window": WINDOW, "standardize": True, "standardize_target": True},
        (inputs(3, 2), quantities(2)),
    ),
    "turned windows with gaps": Case(
        SERIES.replace("9.5", ""),
        FORECAST | {"window": {"length": 3, "series": "site"}, "layout": "channels-first", "missing": "drop"},
        (inputs(2, 3), quantities()),
    ),
    "rows": Case(
        [
            {"age": 61, "Größe": "1.75", "ward": " North", "outcome": "ill"},
            {"age": True, "Größe": None, "ward": None, "outcome": "well"},
            {"age": 3, "ward": "south"},
        ],
        KEYS | {"missing": 2},
    ),
    "pixels": Case(
        {"x": PIXELS, "y": LABELS}, {"scale": 1 / 255, "standardize": True}, (inputs(3, 4, 2), classes(3))
    ),
    "channels last": Case(
        {"x": PIXELS.transpose(0, 2, 3, 1), "y": np.eye(3)[LABELS]},
        {"standardize": True},
        (inputs(4, 2, 3), classes(3)),
    ),
    "numbers as class names": Case(
        {"x": PIXELS[:, 0], "y": LABELS[:, None] + 1.0}, {"classes": [3, 1, 2]}, (inputs(1, 4, 2), classes(3))
    ),
    "tokens": Case(IDS, {}, TOKENS),
    "an array for each column": Case(
        {"A": LABELS / 3, "b": LABELS.astype(np.int16), "c": LABELS}, PAIR, (inputs(1), quantities(2))
    ),
    "a query": Case(re.sub(",[a-z]+\n", "\n", CLEAN), KEYS | {"mean": [2]}, query=True),
    "a query without a header": Case(re.sub(",[a-z]+\n", "\n", BODY), saved={"columns": NAMES}, query=True),
}

# Each with words that both messages have.
REFUSED = {
    "row 3, column age: .NA. is not a number": Case(CLEAN.replace("47", "NA")),
    "row 5, column Größe: the cell is empty": Case(CLEAN.replace("1.5,", ",")),
    "row 5, column age: .47 y. is not a number": Case("Title\n\n" + CLEAN.replace("47", "47 y")),
    "row 3, column outcome: .gone. is not one of": Case(CLEAN.replace("ill", "gone", 1)),
    "row 3, column ward: .west. is not one of": Case(
        CLEAN.replace("South", "west"), KEYS | {"unseen": "refuse"}
    ),
    "row 2, column age: it has 1e.39: that does not fit in float32": Case(CLEAN.replace("61", "1e39")),
    "row 2, column a: .1,234. could hold": Case("a;b;c\n1,234;1;0\n", PAIR, (inputs(1), classes(2))),
    "row 3, column b: b, c must have exactly one 1": Case(
        "a,b,c\n1,1,0\n2,1,1\n", PAIR, (inputs(1), classes(2))
    ),
    "row 2, column c: it has 7: Cox": Case("a,b,c\n1,0,7\n", PAIR, (inputs(1), quantities(2, survival=True))),
    "row 4 has 5 cells, but the header in row 1 has 4": Case(CLEAN.replace('"', "")),
    "row 4: a quote is left open": Case(CLEAN.replace('new"', "new")),
    "row 8 looks like a total": Case(CLEAN + "Total,1,north,ill\n"),
    "no column named age": Case(CLEAN.replace("age", "years")),
    "columns 1 and 2 are both named age": Case(CLEAN.replace("Größe", "age"), KEYS | {"features": ["age"]}),
    "takes 4 values, and the columns give 5": Case(CLEAN, signature=(inputs(4), classes(2))),
    "the file is empty": Case("\n \n"),
    "the table has no rows": Case(CLEAN.partition("\n")[0]),
    "row 2, column when: .2024-02-30 10:30.02:00. is not a time": Case(
        SERIES.replace("03-01", "02-30"), FORECAST | {"window": WINDOW}, (inputs(3, 2), quantities(2))
    ),
    "array y has 2 in row 2: the model has 2 classes": Case(
        {"x": LABELS, "y": LABELS}, {}, (inputs(), classes(2))
    ),
    "array ids has 10 in row 0: the model takes 0 to 9": Case(IDS | {"ids": IDS["ids"] * 5}, {}, TOKENS),
    "array ids has 0.5 in row 0: the model needs whole": Case(IDS | {"ids": IDS["ids"] / 2}, {}, TOKENS),
    "x has 6, y has 5": Case({"x": LABELS, "y": LABELS[:5]}, {}, (inputs(), classes(3))),
    "move the channels": Case({"x": PIXELS, "y": LABELS}, {}, (inputs(2, 3, 4), classes(3))),
    "at least 10 examples": Case(CLEAN, KEYS | {"standardize": "site"}, query=True),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = AS_SAVED | READ | REFUSED
    return dict(zip(cases, read_both(cases.values(), tmp_path_factory.mktemp("tables")), strict=True))


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_reads_the_same_however_it_was_saved(results, name):
    assert_same(*results[name])
    assert results[name][1] == results["clean"][1]


@pytest.mark.parametrize("name", READ)
def test_a_tab_gets_the_arrays_that_python_gets(results, name):
    assert_same(*results[name])


def test_a_tab_with_too_few_examples_sends_zeros(results):
    moments = results["too few to measure"][1]["moments"]
    assert moments == {"counts": [0] * 5, "sums": [0] * 5, "squares": [0] * 5}


@pytest.mark.parametrize("words", REFUSED)
def test_a_tab_refuses_what_python_refuses_and_names_the_same_place(results, words):
    python, tab = results[words]
    assert re.search(words, str(python))
    assert re.search(words, tab["error"])


def random_case(seed):
    """A table that is saved in some way, and often damaged."""
    chance = random.Random(seed)
    separator, mark = chance.choice([",", ",", ";", "\t", "|", " "]), chance.choice("..,")
    words = ["north", "Süd", "a b", 'say "hi"', "x,y;z", "two\nlines", "-", "7"]
    odd = [
        "",
        "NA",
        "?",
        "1,234",
        "1.234",
        "1 000",
        "x",
        "TRUE",
        "-0",
        "1e999",
        '"',
        "'=1",
        " 5",
        "−2",
        "1_0",
    ]
    damage = chance.choice([0, 0, 0.01, 0.1])

    def number():
        return f"{chance.gauss(0, 10 ** chance.randint(0, 4)):.{chance.randint(0, 4)}f}".replace(".", mark)

    def written(cell):
        needs_quotes = not cell or any(sign in cell for sign in f'"\n{separator}')
        if chance.random() < (1 - damage if needs_quotes else 0.1):
            cell = '"' + cell.replace('"', '""') + '"'
        return " " * (chance.random() < 0.05) + cell + " " * (chance.random() < 0.05)

    makers = {
        "a": number,
        "b": number,
        "kind": lambda: chance.choice(words),
        "y": lambda: chance.choice("012"),
    }
    names = chance.sample(list(makers), 4)
    rows = [
        [chance.choice(odd) if chance.random() < damage else makers[name]() for name in names]
        for _ in range(chance.choice([1, 2, 6, 12, 130]))
    ]
    saved = {"columns": names} if (is_bare := chance.random() < 0.2) else {}
    lines = [separator.join(map(written, row)) for row in [names] * (not is_bare) + rows]
    for _ in range(chance.choice([0, 0, 1, 3])):
        lines.insert(chance.randint(0, len(lines)), chance.choice(["", " ", separator * 3]))
    lines[:0] = chance.choice([[], [], [], ["Report"], ["Ward 3, 2024", ""], [f"sep={separator}"]])
    saved |= chance.choice([{}, {}, {}, {"decimal": mark}, {"separator": separator}])
    end = chance.choice(["\n", "\r\n", "\r"])
    keys = {
        "features": ["a", "kind", "b"],
        "target": ["y"],
        "categories": {"kind": words[:-1]},
        "missing": chance.choice(["refuse", "drop", "drop", 0.5]),
    }
    content = (end.join(lines) + chance.choice([end, ""])).encode(
        chance.choice(["utf-8", "utf-8-sig", "utf-16"])
    )
    return Case(content, keys, (inputs(9), chance.choice([classes(3), quantities()])), saved)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_random_tables_are_read_alike_or_refused_alike(tmp_path, count):
    pairs = read_both(map(random_case, range(count)), tmp_path)
    refused = {seed for seed, (python, _) in enumerate(pairs) if isinstance(python, InputError)}
    assert count / 10 < len(refused) < count / 2
    assert {seed for seed, (_, tab) in enumerate(pairs) if "error" in tab} == refused
    for seed in set(range(count)) - refused:
        assert_same(*pairs[seed])
