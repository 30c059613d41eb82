"""What a Flower ServerApp needs of an experiment: arrays to start from, a test, and an ONNX file."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result

from fedort.config.experiment import Experiment, PathLike, as_experiment
from fedort.core.arguments import checked
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.data.loading import HOST_BYTES, gather
from fedort.data.schema.preprocessing import preprocess
from fedort.engine.compute import DEFAULT
from fedort.engine.evaluator import Evaluator
from fedort.flower.matching import Names
from fedort.flower.model import FlowerModel
from fedort.flower.records import to_arrays, to_record
from fedort.store.export import export as export_weights

log = logging.getLogger(__name__)


@checked
def initial_arrays(
    experiment: Experiment | PathLike, *, like: Mapping[str, Any] | None = None, names: Names | None = None
) -> ArrayRecord:
    """The model's starting weights, named as in its manifest, or laid out `like` a PyTorch state_dict."""
    return to_record(FlowerModel(as_experiment(experiment), names).initial(like))


@checked
def evaluate_fn(
    experiment: Experiment | PathLike, *, names: Names | None = None
) -> Callable[[int, ArrayRecord], MetricRecord]:
    """A function for a strategy's `start`, which scores each round's arrays on `data.test`."""
    model = FlowerModel(as_experiment(experiment), names)
    if model.test is None:
        raise InputError("the experiment has no data.test to evaluate on")
    schema, signature = model.schema, model.bundle.signature
    test = preprocess(gather(model.test, schema, signature, HOST_BYTES), schema, signature)
    evaluator = Evaluator(model.bundle, DEFAULT.resolved())

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        return MetricRecord({**evaluator.score(model.weights(to_arrays(arrays)), test).as_metrics("test_")})

    return evaluate


@checked
def export(
    experiment: Experiment | PathLike,
    arrays: Result | Mapping[str, Any] | Sequence[Array],
    path: PathLike,
    *,
    like: Mapping[str, Any] | None = None,
    names: Names | None = None,
) -> Path:
    """Write the user's own graph with the weights of a Result, an ArrayRecord or a NumPyClient's list."""
    if isinstance(arrays, Result) and not (arrays := arrays.arrays):
        raise InputError("Flower's result holds no arrays: no round had a reply. Its log has the errors")
    model = FlowerModel(as_experiment(experiment), names)
    weights = model.weights(
        model.name(arrays, like) if isinstance(arrays, list | tuple) else to_arrays(arrays)
    )
    if personal := model.split.personal_names:
        log.warning("%s stayed on the nodes, so the export has them untrained", listing(personal))
    return export_weights(model.bundle, weights, Path(path), model.schema)
