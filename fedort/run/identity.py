"""A run's identity: the settings and inputs that decide its result, which a resume must not change."""

import dataclasses
import json
from operator import attrgetter
from typing import Any

from fedort.config.experiment import Experiment
from fedort.config.settings import TextFormat
from fedort.config.user_code import portable
from fedort.config.validation import flatten, plain
from fedort.core.errors import InputError
from fedort.data.schema.sizing import SIZED_KEYS, SIZED_MODELS
from fedort.privacy.calibration import FITTED
from fedort.run.driver import Driver
from fedort.store.journal import Journal
from fedort.store.run import RunHeader

# These can change without altering a past round, or are compared in another form.
_FREE = (
    "rounds",
    "eval_every",
    "keep_rounds",
    "keep_best",
    "callbacks",
    "stopping",
    "server",
    "changes",
    "model",
    "fleet.trace",
    *(f"{table}.{key}" for table in ("data", "fleet") for key in TextFormat.__struct_fields__),
    *(f"evaluation.{key}" for key in ("metrics", "clients", "initial", "by_client", "bins")),
    "data.site_test",
    "privacy.epsilon",
    "privacy.blt",
    *FITTED,
    "privacy.range",
    "privacy.max_dropout",
    "privacy.max_colluding",
)
_FREE_DATA = ("data.tokenizer", "data.root", "data.train", "data.test", "data.clients", "round.clients")
_FOUND = (
    "target",
    "features",
    "classes",
    "categories",
    "window",
    "layout",
    "text",
    "prompt",
    "response",
    "messages",
)
INFERRED = tuple(f"data.{key}" for key in _FOUND)


def resolve_defaults(experiment: Experiment, journal: Journal) -> Experiment:
    """Fill in the defaults that depend on other keys. A learning-rate schedule keeps its first length."""
    overrides: dict[str, Any] = {
        "strategy": plain(experiment.strategy.resolved()),
        "data.partition": plain(experiment.data.partition.resolved()),
        "data.augment": [plain(entry.resolved()) for entry in experiment.data.augment],
        "compression.upload": plain(experiment.compression.upload.resolved()),
    }
    if experiment.privacy.clip:
        overrides["privacy.clip"] = plain(experiment.privacy.clip.resolved())
    for key, given in (
        ("local.schedule", experiment.local.schedule),
        ("strategy.schedule", experiment.strategy.schedule),
    ):
        if given:
            overrides[key] = schedule = plain(given.resolved())
            if schedule["final"] is not None and schedule["rounds"] is None:
                first = flatten(journal.settled.experiment) if journal.settled else {}
                schedule["rounds"] = first.get(f"{key}.rounds") or experiment.rounds
    return experiment.override(overrides)


def as_first_started(experiment: Experiment, header: RunHeader) -> Experiment:
    """The experiment with what its first start took from the data, so that nothing is guessed again."""
    first, keys = header.experiment, SIZED_KEYS if experiment.model.name in SIZED_MODELS else {}
    known = {f"{table}.{key}": first[table].get(key) for table in keys for key in keys[table]}
    found = ("target", *("classes", "text", "prompt", "response", "messages") * bool(header.schema.tokenizer))
    known |= {f"data.{key}": getattr(header.schema, key) for key in found}
    unset = {key: value for key, value in known.items() if attrgetter(key)(experiment) is None}
    return experiment.override({key: value for key, value in unset.items() if value is not None})


def identity_of(experiment: Experiment, driver: Driver) -> dict[str, Any]:
    """The part of the identity that the settings alone give, under dotted keys."""
    left_out = (*_FREE, *_FREE_DATA, *INFERRED, *driver.free_keys)
    identity = {
        key: value
        for key, value in flatten(experiment.to_dict()).items()
        if not any(key == other or key.startswith(f"{other}.") for other in left_out)
    }
    local, schema = experiment.local, experiment.data.schema
    return identity | {
        "data.standardize": schema.standardize,
        "data.standardize_target": schema.standardize_target,
        "strategy.name": portable(experiment.strategy.name),
        "local.weight_decay": local.decay,
        "local.epochs": None if local.steps else identity["local.epochs"] or 1,
    }


def describe(part: object) -> str:
    """A description of a strategy or one of its parts that is the same in every process."""
    if dataclasses.is_dataclass(part):
        values = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
        fields = {field.name: value for field, value in values if not _is_unset(field, value)}
    elif " at 0x" in repr(part):
        attributes = getattr(part, "__dict__", {}).items()
        fields = {k: v for k, v in attributes if isinstance(v, int | float | str) and not k.startswith("_")}
    else:
        return repr(part)
    return f"{type(part).__name__}({', '.join(f'{key}={describe(value)}' for key, value in fields.items())})"


def _is_unset(field: dataclasses.Field[Any], value: object) -> bool:
    """Whether a field is at a default of None. Leaving those out lets a part gain fields later."""
    return value is None and field.default is None


def check_resumable(
    journal: Journal, driver: Driver, rounds: int, identity: dict[str, Any], whole: bool
) -> None:
    """Refuse a resume that would alter past rounds.

    Unless the identity is `whole`, only the keys that it has so far are compared.
    """
    header, done = journal.settled, journal.committed
    if header is None:
        return

    def refuse(cause: str) -> InputError:
        why = ", and devices may already have sent their noisy updates for round 1"
        why *= bool(header.asked_round and not done)
        return InputError(
            f"{journal.folder}: cannot resume: {cause}{why}. Undo that, or start a new run in another folder"
        )

    if header.driver != driver.name:
        raise refuse(f"the run was made by fedort {header.driver}, not fedort {driver.name}")
    if rounds < done:
        raise refuse(f"rounds is {rounds}, and the run already has {done}")
    # A run from before a key existed had what is now its default.
    defaults = identity_of(Experiment.from_dict({"rounds": 1, "model": {"name": "mlp"}}), driver)
    for key in [*identity, *(header.identity if whole else ())]:
        if (before := header.identity.get(key, defaults.get(key))) != identity.get(key):
            raise refuse(f"{key} {_change(before, identity.get(key))}")


def _change(before: Any, after: Any) -> str:
    if all("sha256:" in str(value) for value in (before, after)):
        return "has other content than before"
    was, now = (
        "unset" if v is None else "set" if "sha256:" in str(v) else json.dumps(v) for v in (before, after)
    )
    return f"was {was} and is now {now}"
