"""One schema from the experiment file to the devices, the export and the Predictor."""

import gzip
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnx
import pandas as pd
import pytest
from PIL import Image

import fedort
from fedort import InputError
from fedort.data.partition import population
from fedort.data.partition.site_files import write_shares
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.federation_pb2_grpc import FederationStub
from tests.support import federation
from tests.support.commands import PATIENCE, eventually
from tests.support.federation import assert_same_weights

FEATURES = [f"größe {at}" for at in range(federation.FEATURES)]
CLASSES = ["ash", "beech", "cedar"]
SCHEMA = {"data.features": FEATURES, "data.target": "tree", "data.classes": CLASSES}


def frame_of(x, y):
    return pd.DataFrame((100 + 10 * x.astype(float)).round(3), columns=FEATURES).assign(
        tree=np.take(CLASSES, y)
    )


FRAMES = {name: frame_of(*data) for name, data in federation.client_data().items()}
FRAMES["bob"] = FRAMES["bob"].query("tree != 'ash'")
TEST = frame_of(*federation.central_data())
POOLED = pd.concat(FRAMES.values())[FEATURES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_bundle):
    """The same three sites twice: saved cleanly, and each in its own way."""
    folder = tmp_path_factory.mktemp("sites")
    federation.lay_out(folder, small_bundle)
    for name in ("clean", "odd"):
        (folder / name).mkdir()
    for name, frame in FRAMES.items():
        frame.to_csv(folder / "clean" / f"{name}.csv", index=False)
    TEST.to_csv(folder / "test.csv", index=False)
    text = FRAMES["ada"].iloc[:, ::-1].assign(note="a;b").to_csv(sep=";", decimal=",")
    text = text.replace("\n", ";\r\n")
    (folder / "odd" / "ada.CSV").write_bytes(f"Survey 2024\r\n\r\n{text}\r\n".encode("cp1252"))
    text = FRAMES["bob"].rename(columns=lambda name: f" {name.title()}").to_csv(sep="\t", quoting=1)
    (folder / "odd" / "bob.tsv.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    FRAMES["cyd"].to_parquet(folder / "odd" / "cyd.parquet")
    return folder


def experiment(folder, **keys):
    base = {"data.train": "clean", "data.test": "test.csv", "data.standardize": True, "data.clients": 3}
    return fedort.Experiment.load(folder / "experiment.toml", base | keys)


@pytest.fixture(scope="module")
def clean(folder):
    return fedort.simulate(experiment(folder), folder / "clean-run", workers=1)


def schema_of(run_folder):
    return json.loads((run_folder / "run.json").read_text())["schema"]


def test_tables_train_as_arrays_that_were_standardized_by_hand(folder, clean, tmp_path):
    mean, std = POOLED.mean(), POOLED.std(ddof=0)
    for name, frame in (FRAMES | {"../test": TEST}).items():
        arrays = (frame[FEATURES] - mean) / std, frame["tree"].map(CLASSES.index)
        federation.save(tmp_path / "clients" / f"{name}.npz", arrays)
    paths = {
        "data.train": tmp_path / "clients",
        "data.test": tmp_path / "test.npz",
        "data.standardize": False,
    }
    by_hand = fedort.simulate(experiment(folder, **paths), tmp_path / "run", workers=1)
    assert_same_weights(clean.weights(), by_hand.weights(), 1e-6)
    assert clean.metrics[-1]["test_loss"] == pytest.approx(by_hand.metrics[-1]["test_loss"], abs=1e-6)


def test_a_deployment_of_oddly_saved_files_reaches_the_same_weights(folder, clean, tmp_path):
    with fedort.Server(experiment(folder), tmp_path / "run", listen="127.0.0.1:0") as server:
        clients = [fedort.Client(server.address, path) for path in (folder / "odd").iterdir()]
        with ThreadPoolExecutor() as pool:
            list(pool.map(fedort.Client.run, clients))
        run = server.wait(PATIENCE)
    assert schema_of(run.folder) == schema_of(clean.folder)
    assert_same_weights(run.weights(), clean.weights(), 1e-6)
    assert run.metrics[-1]["test_loss"] == pytest.approx(clean.metrics[-1]["test_loss"], abs=1e-6)


def test_files_in_a_stated_format_are_simulated_split_and_deployed(folder, clean, tmp_path, cli):
    """Read as Windows-1252, none of these files has a column of the schema."""
    stated = {"encoding": "cp850", "separator": "|", "decimal": ","}
    (tmp_path / "sites").mkdir()
    for name, frame in (FRAMES | {"../test": TEST}).items():
        frame.to_csv(tmp_path / "sites" / f"{name}.csv", index=False, encoding="cp850", sep="|", decimal=",")
    keys = {"data.train": tmp_path / "sites", "data.test": tmp_path / "test.csv"}
    keys |= SCHEMA | {f"data.{key}": value for key, value in stated.items()}
    simulated = fedort.simulate(experiment(folder, **keys), tmp_path / "simulated", workers=1)
    assert_same_weights(simulated.weights(), clean.weights(), 1e-6)

    whole = experiment(folder, **keys | {"data.train": tmp_path / "test.csv"})
    write_shares(whole.data, whole.seed, tmp_path / "shares")
    unsplit = fedort.simulate(whole, tmp_path / "whole", workers=1)
    split = fedort.simulate(
        whole.override({"data.train": tmp_path / "shares"}), tmp_path / "split", workers=1
    )
    assert_same_weights(split.weights(), unsplit.weights(), 1e-6)

    with fedort.Server(experiment(folder, **keys), tmp_path / "run", listen="127.0.0.1:0") as server:
        ada = cli("client", "--server", server.address, "--data", tmp_path / "sites" / "ada.csv")
        own = {"encoding": "utf-8", "separator": ",", "decimal": "."}  # which come before the server's
        with (
            fedort.Client(server.address, tmp_path / "sites" / "bob.csv", **stated) as bob,
            fedort.Client(server.address, folder / "clean" / "cyd.csv", **own) as cyd,
        ):
            assert cyd.wait(PATIENCE) and bob.wait(PATIENCE)
        ada.exits(0)
        run = server.wait(PATIENCE)
    assert schema_of(run.folder).keys() == schema_of(clean.folder).keys()  # so release 1 can decode it
    assert_same_weights(run.weights(), clean.weights(), 1e-6)


class Caller:
    """A device that sends statistics and nothing else."""

    def __init__(self, address, name):
        self.stub = FederationStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
        self.caller = pb.Caller(protocol_version=protocol.VERSION, client_id=name, instance=name)

    def send(self, counts=10, sums=1000, squares=40, width=federation.FEATURES):
        description = self.stub.Describe(self.caller, PATIENCE)
        request = pb.CheckInRequest(
            caller=self.caller,
            bundle_sha256=description.files["bundle.json"].digest,
            schema_sha256=protocol.json_digest(description.schema_json),
            statistics=pb.Statistics(counts=[counts] * width, sums=[sums] * width, squares=[squares] * width),
        )
        return self.stub.CheckIn(request, PATIENCE)


def test_statistics_are_checked_and_outlive_a_server_that_completed_no_round(folder, tmp_path):
    settings = experiment(folder, **{"data.clients": 1})
    with fedort.Server(settings, tmp_path / "run", listen="127.0.0.1:0") as server:
        caller = Caller(server.address, "first")
        for unsound in ({"width": 0}, {"sums": np.nan}, {"counts": -1}, {"squares": np.inf}, {"counts": 0}):
            with pytest.raises(grpc.RpcError) as error:
                caller.send(**unsound)
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        with pytest.raises(InputError, match="yet to gather its statistics"):
            fedort.Run(tmp_path / "run").export(tmp_path / "early.onnx", 0)
        assert caller.send().WhichOneof("answer") == "wait"  # and no lease, since its data is still raw
        eventually(lambda: "mean" in schema_of(tmp_path / "run"), "the statistics")
    with fedort.Server(settings, tmp_path / "run", listen="127.0.0.1:0") as server:
        fedort.Client(server.address, FRAMES["ada"], id="second").run()
        server.wait(PATIENCE)
    assert [schema_of(tmp_path / "run")[key] for key in ("mean", "std")] == [[100] * 6, [2] * 6]


def test_a_resumed_run_may_state_its_schema_but_not_change_it(folder, clean, tmp_path):
    fedort.simulate(experiment(folder, rounds=1), tmp_path / "run", workers=1)
    with pytest.raises(InputError, match=r"cannot resume: data\.classes was"):
        fedort.simulate(experiment(folder, **{"data.classes": CLASSES[::-1]}), tmp_path / "run", workers=1)
    resumed = fedort.simulate(
        experiment(folder, **SCHEMA, **{"data.train": "odd"}), tmp_path / "run", workers=1
    )
    assert_same_weights(resumed.weights(), clean.weights())


def test_the_export_records_the_schema_and_the_predictor_applies_it(folder, clean, tmp_path):
    path = clean.export(tmp_path / "model.onnx")
    recorded = json.loads(onnx.load(path).metadata_props[0].value)["schema"]
    np.testing.assert_allclose(recorded["std"], POOLED.std(ddof=0))
    x = ((FRAMES["ada"][FEATURES] - POOLED.mean()) / POOLED.std(ddof=0)).to_numpy()
    expected = federation.forward(clean.weights(), x)[1].argmax(axis=1).tolist()
    assert len(set(expected)) > 1
    shuffled = FRAMES["ada"][FEATURES[::-1]]
    for predictor in (fedort.Predictor(path), fedort.Predictor(clean)):
        assert predictor.classes == CLASSES
        for data in (
            folder / "odd" / "ada.CSV",
            shuffled,
            shuffled.to_dict("records"),
            shuffled.to_dict("list"),
            FRAMES["ada"][FEATURES].to_numpy(),
            {"features": FRAMES["ada"][FEATURES].to_numpy()},
        ):
            assert predictor(data).argmax(axis=1).tolist() == expected
    assert predictor(shuffled.iloc[0].to_dict()).shape == (1, 3)
    with pytest.raises(InputError, match="no column named größe 0"):
        predictor(shuffled.iloc[:, :-1])


def test_a_trainer_keeps_the_schema_of_its_first_data(small_bundle, tmp_path):
    trainer = fedort.Trainer(small_bundle, lr=0.2, schema={"standardize": True})
    trainer.fit(TEST, epochs=10)
    accuracy = trainer.evaluate(FRAMES["bob"].iloc[:, ::-1])["accuracy"]
    predictor = fedort.Predictor(trainer.export(tmp_path / "model.onnx"))
    named = np.take(predictor.classes, predictor(FRAMES["bob"]).argmax(axis=1))
    assert accuracy == (named == FRAMES["bob"]["tree"]).mean() > 0.7


def test_check_says_what_it_read_and_takes_no_part(folder, tmp_path, cli, caplog):
    caplog.set_level(logging.INFO, "fedort")
    (tmp_path / "bad.csv").write_text(
        (folder / "clean" / "bob.csv").read_text().replace("cedar", "Secret", 1)
    )
    with fedort.Server(experiment(folder), tmp_path / "run", listen="127.0.0.1:0") as server:
        good, bad = (
            cli.client(server.address, p, "--check") for p in (folder / "odd/ada.CSV", tmp_path / "bad.csv")
        )
        lines = [" ".join(line.split()) for line in good.exits(0).stdout.splitlines()]
        bad.fails("bad.csv: row ", "column tree: 'Secret' is not one of data.classes")
    assert (
        "37 examples, from text in Windows-1252, separated by semicolons, with its header in row 3"
        in lines[0]
    )
    first = FRAMES["ada"][FEATURES[0]]
    assert f"größe 0 {first.min():g} to {first.max():g}" in lines
    assert f"beech {(FRAMES['ada']['tree'] == 'beech').sum()}" in lines
    assert "Columns not used: note, the unnamed column 1" in lines
    assert "joined" not in caplog.text and "Secret" not in caplog.text


def test_an_error_in_a_round_reaches_the_server_as_a_bare_code(folder, tmp_path, caplog):
    class Spoiled:
        def __len__(self):
            return 9

        def __getitem__(self, at):
            return np.zeros(6), "Secret" if at == 8 else "ash"

    settings = experiment(folder, **{"data.clients": 1, "data.standardize": False})
    with fedort.Server(settings, tmp_path / "run", listen="127.0.0.1:0") as server:
        with pytest.raises(InputError, match=r"round 1: .* row 8: 'Secret'"):
            fedort.Client(server.address, Spoiled(), id="site").run()
        eventually(lambda: "client site failed" in caplog.text, "the server's warning")
    assert "Secret" not in caplog.text
    assert not any(b"Secret" in content for content in federation.snapshot(tmp_path / "run").values())
    reports = pb.ReportRequest.DESCRIPTOR.fields_by_name["failure"]
    assert reports.type == reports.TYPE_ENUM


def test_streamed_pictures_train_as_those_in_memory_do(folder, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for at in range(24):
        path = tmp_path / "pictures" / CLASSES[at % 3] / f"{at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 80 * (1 + at % 3), (5 + at, 9), np.uint8)).save(path)
    keys = {"data.train": tmp_path / "pictures", "data.test": tmp_path / "pictures", "data.holdout": 0.25}
    keys |= {"data.image_size": [2, 3], "data.partition": "dirichlet", "data.clients": 2}
    held = fedort.simulate(experiment(folder, **keys), tmp_path / "held", workers=1)
    monkeypatch.setattr(population, "HOST_BYTES", 0)
    streamed = fedort.simulate(experiment(folder, **keys), tmp_path / "streamed", workers=1)
    assert_same_weights(streamed.weights(), held.weights())
    assert streamed.metrics[-1]["holdout_loss"] == held.metrics[-1]["holdout_loss"]

    predictor, files = fedort.Predictor(held), sorted((tmp_path / "pictures").glob("*/*"))
    right = np.take(predictor.classes, predictor(files).argmax(axis=1)) == [
        path.parent.name for path in files
    ]
    assert right.mean() == held.metrics[-1]["test_accuracy"]
    with Image.open(files[0]) as picture:
        np.testing.assert_array_equal(predictor(picture), predictor(str(files[0])))


def test_a_csv_client_imports_no_heavy_library_and_a_missing_one_names_its_extra(folder, cli):
    script = f"""
import sys, fedort
fedort.Client("127.0.0.1:1", {str(folder / "odd" / "ada.CSV")!r})
print({{"pandas", "pyarrow", "PIL", "torch"}} & sys.modules.keys())
sys.modules["pyarrow"] = None
try:
    fedort.Client("127.0.0.1:1", {str(folder / "odd" / "cyd.parquet")!r})
except fedort.InputError as error:
    print(error)
del sys.modules["pyarrow"]
from fedort.data.sources import read
table = read({str(folder / "odd" / "cyd.parquet")!r}).table
table.text("tree"), table.numbers({FEATURES[0]!r})
print("pandas" in sys.modules)
"""
    heavy, message, pandas = cli.python("-c", script).exits(0).stdout.splitlines()
    assert (heavy, pandas) == ("set()", "False")
    assert message.endswith('pip install "fedort[parquet]"')


def test_each_guess_is_announced(simulate, tmp_path, caplog):
    caplog.set_level("INFO", "fedort")
    rows = "".join(f"1,2,3,4,5,{at},{kind}\n" for at, kind in enumerate(["cat", "dog", "eel"] * 4))
    (tmp_path / "pets.csv").write_text("a,b,c,d,e,f,kind\n" + rows)
    simulate({"rounds": 1, "data.train": "pets.csv", "data.test": "", "data.clients": 2})
    for guess in 'target = ["kind"]', 'features = ["a", "b"', 'classes = ["cat", "dog", "eel"]':
        assert f"taking data.{guess}" in caplog.text
