"""A Flower Grid whose nodes are ClientApps in this process."""

from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedort.flower.cohort import CohortGrid, flower_runtime
from fedort.flower.records import to_arrays, to_record


def context(**config):
    return Context(1, 7, {key.replace("_", "-"): value for key, value in config.items()}, RecordDict(), {})


class Nodes(CohortGrid):
    def __init__(self, apps):
        self.nodes = {at: (app, context(partition_id=at)) for at, app in enumerate(apps)}

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, *, timeout=None):
        ordered = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        return [app(m, node) for m in ordered for app, node in [self.nodes[m.metadata.dst_node_id]]]


def federate(strategy, apps, arrays, rounds=3, **options):
    with flower_runtime():
        return strategy.start(Nodes(apps), arrays, rounds, **options)


def ask(app, arrays, config=None, node=None, kind="train"):
    """The arrays and the metrics of one node's reply."""
    content = RecordDict({"model": to_record(to_arrays(arrays)), "config": ConfigRecord(config or {})})
    with flower_runtime():
        reply = app(Message(content, 7, kind), node or context(partition_id=0)).content
    return to_arrays(reply.get("model", {})), dict(reply["metrics"])
