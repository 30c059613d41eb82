"""Asks for the gradient graph of a loss that an algorithm has traced. `own_loss.py` makes it, in a child."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from fedort.algorithms.tracing.model import TracedLoss
from fedort.core.arrays import Array
from fedort.data.samples import made_up_batch
from fedort.rounds.program import Part
from fedort.store.bundle import Bundle

LOSS_FILE, PART_FILE = "loss.onnx", "part.msgpack"


def made_up_batches(bundle: Bundle) -> list[dict[str, Array]]:
    """Two batches that the model takes, which differ in every free size."""
    return [made_up_batch(bundle.signature, sizes) for sizes in bundle.index.sample_sizes]


def prepare_part(bundle: Bundle, loss: TracedLoss, batch: Mapping[str, Array] | None = None) -> Part:
    """The model's gradient graph for this loss, checked against finite differences.

    With a `batch`, the loss was traced on that alone, and the part suits only batches of its shapes.
    """
    from fedort.preparation.child import run_apart

    batches = [batch] if batch else made_up_batches(bundle)
    shapes = {field.name: [each[field.name].shape for each in batches] for field in bundle.signature}
    with tempfile.TemporaryDirectory(prefix="fedort-") as folder:
        Path(folder, LOSS_FILE).write_bytes(loss.model.SerializeToString())
        run_apart(
            "own_loss", loss.place, str(bundle.folder.absolute()), folder, shapes | loss.shapes, loss.place
        )
        return msgspec.msgpack.decode(Path(folder, PART_FILE).read_bytes(), type=Part)
