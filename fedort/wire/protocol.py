"""Constants and conversions that both ends share."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

from fedort.config.settings import Schema, TextFormat
from fedort.core.errors import InputError
from fedort.rounds.messages import Task
from fedort.wire import federation_pb2 as pb

VERSION = 1
TASK_FORMAT = 2
SERVICE = pb.DESCRIPTOR.services_by_name["Federation"]
CHUNK_BYTES = 2**20
SMALLEST_CHUNK_BYTES = 2**12
MAX_MESSAGE_BYTES = 8 * 2**20
RETRY_AFTER = "retry-after-ms"  # trailing metadata, with RESOURCE_EXHAUSTED
LINKED, PREDICTOR = "linked", "predictor"  # the extras for a device that can only run graphs
KEEPALIVE_MS = 10_000
MAX_ID_LENGTH = 128
MAX_OPEN_RUNS = 100
NO_EXCHANGE = "the task has no secure aggregation"  # the refusal of an Exchange call in a plain run
# How the server's log words each failure that a device can report.
FAILURES: dict[int, str] = {
    pb.FAILURE_DIVERGED: "diverged",
    pb.FAILURE_OUT_OF_RANGE: "has an update beyond privacy.range; raise that, and restart",
    pb.FAILURE_DECLINED: "declined: it asks for more privacy, or for a larger secure sum",
    pb.FAILURE_INELIGIBLE: "declined: by its own count, the participation limits keep it out",
}
# And why a device stays out of a run, and what one is doing.
ABSTENTIONS: dict[int, str] = {
    pb.ABSTENTION_AWAITS_APPROVAL: "awaits its site's approval",
    pb.ABSTENTION_NOT_APPROVED: "declined: its site did not approve",
    pb.ABSTENTION_PRIVACY: "declined: it requires more privacy",
    pb.ABSTENTION_DATA: "declined: its data does not fit",
    pb.ABSTENTION_MODEL: "declined: it cannot train the model",
}
STAGES: dict[int, str] = {
    pb.STAGE_READING: "reading its data",
    pb.STAGE_DOWNLOADING: "downloading",
    pb.STAGE_TRAINING: "training",
    pb.STAGE_EVALUATING: "evaluating",
    pb.STAGE_UPLOADING: "uploading",
}

_FIRST_KEYS = {
    "kind", "round", "seed", "local", "holdout", "attempt", "rule", "weighted", "personal", "compression",
    "clipping", "masking",
}  # fmt: skip
_NOVELTIES = {
    "wanted": "evaluation.metrics",
    "scope": "evaluation on other data than the holdout",
    "limits": "participation limits",
    "shares": "distributed noise",
    "dp_sgd": "DP-SGD",
}
_FIRST_LOCAL_KEYS = {
    "epochs", "steps", "batch_size", "optimizer", "lr", "momentum", "weight_decay", "betas", "eps",
}  # fmt: skip

# This digest catches accidents, and TLS catches attacks. SHA-256 would take a third of a round's time.
VectorDigest = xxhash.xxh3_128


def caller_of(request: Any) -> pb.Caller:
    caller: pb.Caller = request if isinstance(request, pb.Caller) else request.caller
    return caller


def describe(content: memoryview) -> pb.Blob:
    """The digest and size by which a vector is named on the wire."""
    return pb.Blob(digest=VectorDigest(content).hexdigest(), size=len(content))


def chunks(content: memoryview, start: int, size: int) -> Iterator[tuple[int, memoryview]]:
    for offset in range(start, len(content), size):
        yield offset, content[offset : offset + size]


def printable(text: str) -> str:
    """The other side's words, made safe for a terminal or a log."""
    return "".join(character if character.isprintable() else " " for character in text[:1000])


def encode_task(task: Task) -> str:
    return msgspec.json.encode(task).decode()


def beyond_format_1(task: Task) -> list[str]:
    """The parts of a task that a device of release 1 would refuse."""
    keys = msgspec.to_builtins(task)
    local = [f"local.{key}" for key in keys["local"].keys() - _FIRST_LOCAL_KEYS]
    local += ['local.optimizer = "adam"'] * (task.local.optimizer == "adam")
    if task.wanted and task.wanted.optional:
        del keys["wanted"]
    secured = ["secure sums of scores"] * bool(task.masking and task.kind != "train")
    return sorted([*(_NOVELTIES.get(key, key) for key in keys.keys() - _FIRST_KEYS), *local, *secured])


def decode_task(text: str) -> Task:
    try:
        return msgspec.json.decode(text, type=Task)
    except msgspec.DecodeError as error:
        raise InputError(f"the server sent a task that this fedort cannot do ({error}); upgrade it") from None


def json_digest(text: str) -> str:
    return "" if text in ("", "{}") else hashlib.sha256(text.encode()).hexdigest()


def decode_schema(text: str) -> Schema:
    try:
        return msgspec.json.decode(text or "{}", type=Schema)
    except msgspec.DecodeError as error:
        raise InputError(
            f"the server sent a schema that this fedort cannot apply ({error}); upgrade it"
        ) from None


def decode_format(text: str) -> TextFormat:
    """The keys of the experiment's format that this fedort knows."""
    try:
        keys = msgspec.json.decode(text or "{}", type=dict[str, object])
        return msgspec.convert(
            {k: v for k, v in keys.items() if k in TextFormat.__struct_fields__}, TextFormat
        )
    except msgspec.DecodeError as error:
        raise InputError(
            f"the server describes its tables in a way that this fedort lacks ({error}); upgrade it"
        ) from None


def check_id(client_id: str) -> str:
    """Return a valid client id, or raise. Ids appear in logs, so they are short and printable."""
    if not (0 < len(client_id) <= MAX_ID_LENGTH and client_id.isprintable()):
        raise InputError(f"a client id is 1 to {MAX_ID_LENGTH} printable characters, not {client_id[:200]!r}")
    return client_id
