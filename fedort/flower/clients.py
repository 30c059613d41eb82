"""fedort's client under each of Flower's two client APIs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flwr.client
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod

from fedort.config.experiment import Experiment, PathLike, as_experiment
from fedort.core.arguments import checked
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.engine.compute import Compute
from fedort.flower.matching import Names
from fedort.flower.node import Node, NodeData, check_node
from fedort.flower.records import Arrays, to_arrays, to_record


@checked
def client_app(
    experiment: Experiment | PathLike | Callable[[Context], Experiment | PathLike],
    *,
    data: NodeData | None = None,
    names: Names | None = None,
    mods: Iterable[Mod] = (),
    engine: str = "auto",
    device: str = "cpu",
    threads: int = 1,
) -> ClientApp:
    """A ClientApp that trains and evaluates the experiment's model, as its [local] table says.

    The node with `partition-id` N has the data of the experiment's client N, or else what `data` gives.
    That, and `experiment` if it is a function, is called with the node's Context. `names` pairs arrays with
    initializers where the model does not tell.
    """
    compute = Compute(engine, device, threads)
    if not callable(experiment):
        check_node(experiment := as_experiment(experiment), data)
    app = ClientApp(mods=list(mods))

    def node(context: Context) -> Node:
        settings = as_experiment(experiment(context) if callable(experiment) else experiment)
        return Node(settings, context, data, names, compute)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        key, arrays = _arrays(message)
        config = {k: v for record in message.content.config_records.values() for k, v in record.items()}
        trained, examples, metrics = node(context).train(arrays, config)
        return _reply(message, examples, metrics, {key: to_record(trained)})

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        return _reply(message, *node(context).evaluate(_arrays(message)[1]), {})

    return app


@checked
class NumPyClient(flwr.client.NumPyClient):
    """The same client for Flower's older API. `context` is the one that Flower gave `client_fn`.

    Its lists are in the order of the manifest, or of `like`, such as a PyTorch state_dict.
    """

    def __init__(
        self,
        experiment: Experiment | PathLike,
        context: Context,
        *,
        data: NodeData | None = None,
        like: Mapping[str, Any] | None = None,
        names: Names | None = None,
        engine: str = "auto",
        device: str = "cpu",
        threads: int = 1,
    ) -> None:
        if not isinstance(context, Context):
            raise InputError(
                f"NumPyClient needs the Context that Flower gives client_fn, not {type(context).__name__}: "
                "Flower makes a new client for each message, and only the Context lasts"
            )
        self._node = Node(as_experiment(experiment), context, data, names, Compute(engine, device, threads))
        self._like = None if like is None else to_arrays(like)

    def get_parameters(self, config: dict[str, Any]) -> list[Array]:
        return [array.copy() for array in self._node.loaded.model.initial(self._like).values()]

    def fit(self, parameters: list[Array], config: dict[str, Any]) -> tuple[list[Array], int, dict[str, Any]]:
        trained, examples, metrics = self._node.train(self._named(parameters), config)
        return list(trained.values()), examples, metrics

    def evaluate(self, parameters: list[Array], config: dict[str, Any]) -> tuple[float, int, dict[str, Any]]:
        examples, metrics = self._node.evaluate(self._named(parameters))
        accuracy = {"accuracy": metrics["eval_acc"]} if "eval_acc" in metrics else {}
        return metrics["eval_loss"], examples, accuracy

    def _named(self, parameters: list[Array]) -> Arrays:
        return self._node.loaded.model.name(parameters, self._like)


def _arrays(message: Message) -> tuple[str, Arrays]:
    records = message.content.array_records
    if len(records) != 1:
        raise InputError(f"a message must hold one ArrayRecord, the model, and this holds {len(records)}")
    ((key, record),) = records.items()
    return key, to_arrays(record)


def _reply(message: Message, examples: int, metrics: dict[str, float], records: dict[str, Any]) -> Message:
    records["metrics"] = MetricRecord({"num-examples": examples, **metrics})
    return Message(RecordDict(records), reply_to=message)
