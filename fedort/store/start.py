"""What a Trainer starts from: a bundle's initial weights, or those of a run's round."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedort.config import validation
from fedort.config.settings import Schema
from fedort.core.arrays import Weights
from fedort.core.errors import InputError
from fedort.store.bundle import Bundle
from fedort.store.run import RoundChoice, Run, is_run, read_bundle, read_schema


def open_start(
    source: Run | str | os.PathLike[str], round: RoundChoice, client: str | None, schema: Mapping[str, Any]
) -> tuple[Bundle, Weights, Schema]:
    """The bundle, the weights and the schema. The keys of `schema` replace those of a run's."""
    if isinstance(source, Run) or is_run(Path(source)):
        run = source if isinstance(source, Run) else Run(source)
        bundle = read_bundle(run.folder).verify()
        weights = bundle.manifest.join(run.weights(round, client=client))
        schema = validation.plain(bundle.completed(read_schema(run.folder))) | dict(schema)
    else:
        bundle = Bundle.open(Path(source)).verify()
        if round is not None or client is not None:
            raise InputError(f"{bundle.folder}: round and client apply to a run, not to a bundle")
        weights = bundle.initial_weights()
    return bundle, weights, validation.convert(schema, Schema, "schema")
