"""A wrong type is named at the edge of the public API, and whatever can work is let through."""

import inspect
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import fedort
from fedort import strategies
from fedort.cli.commands import fedort as commands
from tests.support import federation
from tests.support.federation import assert_same_weights


@pytest.fixture
def calls(experiment_file, finished_run, small_bundle, tmp_path):
    """Each public function by name, with the arguments that it needs."""
    run, trainer, out = finished_run, fedort.Trainer(small_bundle), tmp_path / "out"
    both = {"experiment": experiment_file, "output": out}
    served = fedort.Experiment.load(experiment_file, {"round.clients": 1})
    batch = federation.examples(4, seed=1)
    return {
        "simulate": (fedort.simulate, both),
        "sweep": (fedort.sweep, both),
        "prepare": (fedort.prepare, {"source": experiment_file, "output": out}),
        "report": (fedort.report, {"sources": run, "output": tmp_path / "out.html"}),
        "evaluate": (fedort.evaluate, {"model": run, "data": batch}),
        "predict": (fedort.predict, {"model": run, "data": batch, "output": tmp_path / "out.csv"}),
        "tensorboard": (fedort.tensorboard, {"folder": out}),
        "Server": (fedort.Server, both | {"experiment": served, "listen": "127.0.0.1:0"}),
        "Client": (fedort.Client, {"server": "127.0.0.1:1", "data": batch, "id": "ada"}),
        "Predictor": (fedort.Predictor, {"source": run}),
        "Run": (fedort.Run, {"folder": run.folder}),
        "Run.weights": (run.weights, {}),
        "Run.export": (run.export, {"path": out}),
        "Trainer": (fedort.Trainer, {"bundle": small_bundle}),
        "Trainer.fit": (trainer.fit, {"data": batch}),
        "Trainer.export": (trainer.export, {"path": out}),
        "Trainer.set_vector": (trainer.set_vector, {"vector": trainer.get_vector()}),
        "Experiment.load": (fedort.Experiment.load, {"path": experiment_file}),
        "Experiment.from_dict": (fedort.Experiment.from_dict, {"table": {}}),
        "Experiment.override": (served.override, {"overrides": {}}),
        "Krum": (strategies.Krum, {"byzantine": 1}),
    } | {
        name: (getattr(strategies, name), {})
        for name in ("Buffered", "Proximal", "ServerAdam", "ServerMomentum", "ServerSgd", "TrimmedMean")
    }


def test_every_argument_refuses_what_it_cannot_use(calls):
    # These take any value, or have a check of their own that knows more than their type.
    flags, own = (
        {"insecure", "secure_only", "fused", "eager", "lockstep", "baselines", "nesterov"}
        | {"stay", "approve", "local_noise"},
        {"strategy", "vector", "options", "keys", "header"},
    )
    for place, (function, given) in calls.items():
        for name in inspect.signature(function).parameters.keys() - flags - own:
            with pytest.raises(fedort.InputError) as caught:
                function(**given | {name: object()})
            if name not in ("data", "test") or place not in ("Client", "Trainer.fit", "evaluate", "predict"):
                assert str(caught.value).startswith(f"{place}: {name} takes ")
                assert isinstance(caught.value, TypeError)


def test_the_message_says_what_is_taken_and_what_was_given(calls, tmp_path):
    for place, wrong, message in [
        ("simulate", {"workers": "2"}, "workers takes a whole number or None, not str '2'"),
        (
            "simulate",
            {"experiment": 3},
            "experiment takes an Experiment, text, a path or a dict (each key text), not int 3",
        ),
        ("simulate", {"callbacks": None}, "callbacks takes a list (each item a function), not None"),
        ("simulate", {"callbacks": [3]}, "callbacks takes a list (each item a function), not list [3]"),
        ("simulate", {"on_round": "print"}, "on_round takes a function or None, not str 'print'"),
        ("Server", {"listen": 8080}, "listen takes text, not int 8080"),
        ("Server", {"credential": False}, "credential takes text, a path or None, not bool False"),
        ("Client", {"max_bytes": None}, "max_bytes takes a whole number, not None"),
        ("Predictor", {"threads": 1.5}, "threads takes a whole number, not float 1.5"),
        ("Run.weights", {"round": "2"}, "round takes a whole number, 'best' or None, not str '2'"),
        (
            "Experiment.override",
            {"overrides": {1: 2}},
            "overrides takes a dict (each key text), not dict {1: 2}",
        ),
    ]:
        function, given = calls[place]
        with pytest.raises(TypeError) as caught:
            function(**given | wrong)
        assert str(caught.value) == f"{place}: {message}"
    with pytest.raises(fedort.InputError, match="callbacks takes a list"):
        fedort.sweep(**calls["sweep"][1], callbacks=print)
    with pytest.raises(fedort.InputError, match="Strategy: buffered takes a Buffered or None, not bool True"):
        fedort.simulate(**calls["simulate"][1], strategy=strategies.Strategy(buffered=True))
    assert not (tmp_path / "out").exists()


class Location:
    def __init__(self, path):
        self.path = str(path)

    def __fspath__(self):
        return self.path


class Listener(list):
    __call__ = list.append


def test_look_alikes_give_the_same_run(experiment_file, finished_run, tmp_path):
    listener = Listener()
    run = fedort.simulate(
        Location(experiment_file),
        Location(tmp_path / "run"),
        workers=2 / 2,
        strategy=strategies.Strategy(server_rule=strategies.ServerSgd(lr=1), weighted=1, buffered=False),
        callbacks=iter([listener]),
        on_round=False,
    )
    assert_same_weights(run.weights(np.int64(3)), finished_run.weights())
    assert [shown.number for shown in listener] == [1, 2, 3]


def test_look_alikes_are_taken_everywhere(calls):
    trainer = calls["Trainer.fit"][0].__self__
    for place, options in [
        (
            "Trainer",
            {"optimizer": "AdamW", "betas": [0.5, 0.9], "lr": np.float32(1), "seed": None, "fused": 1},
        ),
        ("Trainer", {"betas": np.array([0.9, 0.999]), "weight_decay": "", "seed": "a word", "schema": ()}),
        ("Trainer.fit", {"epochs": 2.0, "batch_size": np.int8(2)}),
        ("Trainer.set_vector", {"vector": trainer.get_vector().tolist()}),
        ("Trainer.set_vector", {"manifest": SimpleNamespace(parameters=trainer.manifest.parameters)}),
        ("Client", {"max_bytes": float("inf"), "wait": Fraction(1, 2), "insecure": None}),
        ("Server", {"status": np.int32(0), "insecure": "yes"}),
        ("Predictor", {"round": "best", "threads": np.int64(1)}),
        ("Experiment.from_dict", {"table": [("rounds", 1), ("model", {"name": "mlp"})]}),
        ("Run.weights", {"round": 2.0}),
        ("Proximal", {"mu": "0.1"}),
    ]:
        function, given = calls[place]
        function(**given | options)


def test_a_numpy_seed_is_the_same_seed(small_bundle):
    trainers = [fedort.Trainer(small_bundle, seed=seed) for seed in (5, np.int64(5))]
    for trainer in trainers:
        trainer.fit(federation.examples(9, seed=1), batch_size=2)
    np.testing.assert_array_equal(*(trainer.get_vector() for trainer in trainers))


def test_a_type_error_in_a_callback_is_left_alone(simulate):
    with pytest.raises(TypeError, match="has no len") as caught:
        simulate(on_round=lambda metrics: len(metrics["round"]))
    assert not isinstance(caught.value, fedort.InputError)


def test_python_takes_the_words_that_flags_take(calls, serve):
    words = {"off", "best", "auto", "cpu", "portable"}  # the others need Ray, a GPU or the training wheel
    tried = set()
    for command, place in ("server", "Server"), ("client", "Client"), ("export", "Run.export"):
        function, given = calls[place]
        for flag in commands.commands[command].params:
            for word in words & {*getattr(flag.type, "choices", ()), *(flag.metavar or "").split("|")}:
                function(**given | {flag.opts[-1].removeprefix("--"): word})
                tried.add(word)
    assert tried == words
    assert serve(status="off").status_url is None
    x, run = federation.examples(3, seed=1)[0], calls["Predictor"][1]["source"]
    np.testing.assert_allclose(fedort.Predictor(run, provider="auto")(x), fedort.Predictor(run)(x), atol=1e-5)
