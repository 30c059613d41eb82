"""As much of Flower's runtime as a strategy needs to aggregate a round that fedort has trained."""

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from flwr.serverapp import Grid

from fedort.core.errors import InputError

PATIENCE = 5.0  # seconds, after which a strategy that still asks for the nodes is waiting for more


class CohortGrid(Grid):
    """A Flower Grid whose nodes are the round's cohort. A client has the same node id in every round."""

    def __init__(self, clients: Iterable[str]) -> None:
        self.clients = {int.from_bytes(hashlib.sha256(c.encode()).digest()[:7]): c for c in clients}
        self._first_asked: float | None = None

    def get_node_ids(self) -> list[int]:
        self._first_asked = self._first_asked or time.monotonic()
        if time.monotonic() - self._first_asked > PATIENCE:
            raise InputError(
                f"Flower's strategy waits for more nodes than the round's {len(self.clients)} clients; "
                "raise round.clients, or lower its minimum"
            )
        return list(self.clients)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError("inside fedort, a Flower strategy can ask the Grid for its node ids and no more")

    set_run = create_message = push_messages = pull_messages = send_and_receive = _refuse
    run = property(_refuse)


@contextmanager
def flower_runtime() -> Iterator[None]:
    """A context in which Flower's messages can be made, and Flower logs only warnings."""
    _assume_identity()

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    (logger := logging.getLogger("flwr")).addFilter(is_warning)
    try:
        yield
    finally:
        logger.removeFilter(is_warning)


def _assume_identity() -> None:
    """Set a task identity, which Flower 1.42 needs for a message and only its launchers set."""
    try:
        from flwr.supercore.task_identity import TaskIdentity
    except ImportError:  # it is private, so a later Flower may do without
        return
    for name in ("run_id", "task_id", "node_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 0)
