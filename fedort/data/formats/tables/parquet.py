"""Reads Parquet files with pyarrow, one column at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.extras import require
from fedort.data.formats.tables.frames import Frame
from fedort.data.formats.unpacking import check_expansion


def _library(path: Path) -> Any:
    return require("pyarrow.parquet", "parquet", f"{path}: reading this")


def _open(path: Path) -> Any:
    parquet = _library(path)
    try:
        metadata = parquet.read_metadata(path)
        leaves = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
        groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        parts = [group.column(at) for group in groups for at in range(group.num_columns)]
        size = sum(max(part.total_uncompressed_size, 4 * part.num_values) for part in parts)
        # Text stays in its dictionary, where one long value that is repeated takes its room only once.
        file = parquet.ParquetFile(
            path, metadata=metadata, read_dictionary=[n for n in leaves if "." not in n]
        )
    except Exception:  # Arrow's errors share no narrower base
        raise InputError(f"{path}: not a Parquet file, or a damaged one") from None
    check_expansion(path, path.stat().st_size, size)
    return file


def read_parquet(path: Path) -> Frame:
    """A Parquet file as a table whose columns are read when they are asked for."""
    file = _open(path)
    names = file.schema_arrow.names

    def fetch(at: int) -> Array:
        try:
            chunks = file.read([names[at]], use_threads=False).column(0).chunks
            return np.concatenate([_from_arrow(chunk) for chunk in chunks]) if chunks else np.empty(0)
        except MemoryError:
            raise
        except Exception:
            raise InputError(f"{path}: column {names[at]} is damaged") from None

    return Frame(str(path), names, "a Parquet table", file.metadata.num_rows, fetch)


def split_parquet(source: Path, shares: Mapping[Path, Array]) -> None:
    """Write the given rows of a Parquet file to each path, with the suffix added."""
    whole = _open(source).read()
    for path, rows in shares.items():
        _library(source).write_table(whole.take(rows), f"{path}.parquet")


def _from_arrow(chunk: Any) -> Array:
    """Convert an Arrow array to NumPy. Its own `to_numpy` would import pandas wherever that is installed."""
    if hasattr(chunk, "dictionary"):
        words = np.fromiter([*chunk.dictionary.to_pylist(), None], object)
        places: Array = np.nan_to_num(_from_arrow(chunk.indices).astype(float), nan=-1).astype(int)
        return words[places]
    if not chunk.null_count and str(chunk.type).startswith(("int", "uint", "float", "double")):
        return np.from_dlpack(chunk)
    return np.fromiter(chunk.to_pylist(), object, len(chunk))
