"""Leases: the task that one client holds, and the checks on what it sends back."""

import math
import secrets
import time
from collections.abc import Mapping

import numpy as np

from fedort.codecs.packing import Packing
from fedort.config.settings import UNCOMPRESSED
from fedort.core.arrays import Array
from fedort.core.errors import listing
from fedort.privacy.mechanism import enforced
from fedort.rounds.messages import Task, Update
from fedort.run.plan import Plan
from fedort.server.transfers import Published, Spool, Upload
from fedort.wire import federation_pb2 as pb

_NOTHING = Packing(UNCOMPRESSED, {}, 0)  # what an evaluation uploads
_MAX_SCALAR = 1e100  # far above any honest value, and low enough that no sum overflows


class UpdateRefused(Exception):
    """An update cannot be counted. The round goes on without its sender."""


class BlowUp(UpdateRefused):
    """An update is finite, but so large that its sender is treated as diverged."""


class Lease:
    """The server's record of one task given to one client, with its downloads and its upload."""

    def __init__(
        self,
        client: str,
        task: Task,
        downloads: Mapping[str, Published],
        counted_round: int,
        plan: Plan,
        spool: Spool,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.client = client
        self.task, self.own_task = task, task.for_client(client)
        self.downloads = downloads
        self.counted_round = counted_round
        self.verdict: str | None = None  # once it is reported: why it was refused, or empty
        self.revoked = False
        self.granted = time.monotonic()
        self.stalled = 0.0  # the seconds without progress, at its last heartbeat
        self._stage = "about to start"
        self.is_engaged = False  # whether the client has begun an exchange that it cannot resume later
        self.is_accepted = False  # whether its upload is queued to be summed
        self.packing = plan.channels.upload if task.kind == "train" else _NOTHING
        self._plan, self._limits = plan, plan.experiment.server
        self.upload = Upload(self.upload_bytes(), spool)

    @property
    def is_awaited(self) -> bool:
        """Whether the next move is the client's."""
        return self.verdict is None

    @property
    def stage(self) -> str:
        """What its client is doing."""
        return "uploading" if self.upload.received else self._stage

    @property
    def activity(self) -> str:
        """The stage, and how far any upload has come."""
        upload = self.upload
        return self.stage + (
            f", {upload.received / upload.size:.0%}" if 0 < upload.received < upload.size else ""
        )

    def note_progress(self, stage: str | None = None, stalled: float = 0) -> None:
        """Take the client's word on its work. Release 1's devices give none, so they never seem stalled."""
        self._stage = stage or ("training" if self.task.kind == "train" else "evaluating")
        self.stalled = min(stalled, time.monotonic() - self.granted) if stalled > 0 else 0.0

    def upload_bytes(self) -> int:
        """The exact size that the upload must have."""
        return self.packing.nbytes

    def check_upload(self, result: pb.Result) -> None:
        """Raise UpdateRefused unless the upload is complete, intact and for this model."""
        upload = self.upload
        if result.manifest_sha256 != self._plan.manifest_digest:
            raise UpdateRefused("the update is for another manifest")
        if list(result.vectors) != list(self.packing.sizes):
            raise UpdateRefused(f"the update's vectors are not those expected: {listing(self.packing.sizes)}")
        if upload.received != upload.size:
            raise UpdateRefused(f"the update has {upload.received} bytes, not the {upload.size} expected")
        if result.upload.digest != upload.digest.hexdigest():
            raise UpdateRefused("the update does not match its digest")

    def checked_scalars(self, result: pb.Result) -> dict[str, float]:
        """The update's scalars. Raises UpdateRefused if they or its vectors are out of bounds."""
        upload, limits = self.upload, self._limits
        is_small = self.packing.is_exact and upload.largest <= limits.max_change
        if not math.isfinite(change := 0 if is_small else self.packing.largest_change(upload.content())):
            raise UpdateRefused("the update holds NaN or infinity, or cannot be decoded")
        if change > limits.max_change:
            raise BlowUp(
                f"the update changes a weight by {change:.3g}, and server.max_change is {limits.max_change:g}"
            )

        def claimed(name: str, low: float = -_MAX_SCALAR, high: float = _MAX_SCALAR) -> float:
            if not low <= (value := result.scalars.get(name, math.nan)) <= high:
                raise UpdateRefused(f"the update's {name} is {value:g}")
            return value

        if self.task.kind == "train":
            measured = {name: claimed(name) for name in self.task.measured}
            counts = self.own_task.counts(
                0 if self.task.clipping else self.checked_examples(claimed("examples", 1))
            )
            return counts | measured | {"bytes_up": upload.size}
        if self.task.kind == "measure":
            return {}
        loss, examples = claimed("loss"), self.checked_examples(claimed("examples", 0))
        labels = int(claimed("labels", 0, examples * self._labels_each))
        return {
            "examples": examples,
            "loss": loss,
            "labels": labels,
            "correct": claimed("correct", 0, labels),
        }

    def checked_statistics(self, result: pb.Result) -> Array | None:
        """The statistics that the task wants. Raises UpdateRefused if they could not be those of any data."""
        wanted, statistics = self.task.wanted, np.array(result.statistics)
        if not wanted or (wanted.optional and not len(statistics)):
            return None
        if len(statistics) != wanted.wholes + wanted.reals:
            raise UpdateRefused(
                f"the update has {len(statistics)} statistics, not {wanted.wholes + wanted.reals}"
            )
        counts, most = statistics[: wanted.wholes], result.scalars.get("examples", 0) * self._labels_each
        if not ((abs(statistics) <= _MAX_SCALAR).all() and ((counts >= 0) & (counts <= most)).all()):
            raise UpdateRefused("the update's statistics are out of bounds")
        return statistics

    @property
    def _labels_each(self) -> int:
        return (
            sum(field.most_values for field in self._plan.bundle.signature if field.target)
            or self._plan.bundle.signature[0].most_values
        )

    def update(self, scalars: dict[str, float], statistics: Array | None = None) -> Update:
        """Decode the upload, and clip it again under differential privacy."""
        vectors = self.packing.unpack(self.upload.content())
        return enforced(
            Update((self.client,), scalars, vectors, scalars.get("weight", 1), statistics=statistics),
            self.task.clipping,
        )

    def rewind(self) -> None:
        """Discard what has been uploaded, so that the client can start again."""
        self.upload.close()
        self.upload = Upload(self.upload.size, self.upload.spool)

    def close(self) -> None:
        self.upload.close()
        self.downloads = {}  # or each idle client would hold on to a round's weights

    def checked_examples(self, examples: float) -> int:
        """The number of examples that a client claims, if `server.max_examples` allows it."""
        if examples > (most := self._limits.max_examples):
            raise UpdateRefused(f"the update claims {examples:g} examples, and server.max_examples is {most}")
        return int(examples)
