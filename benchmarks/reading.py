"""How the time and memory of reading data grow from 100,000 rows to 1,000,000.

    python benchmarks/reading.py [ROWS ...]

Each file is read in a new process. Time is in CPU seconds, and memory is the peak beyond what the process
held with its libraries loaded. It needs the parquet extra, and about 1 GB of temporary files.
"""

import gzip
import importlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FEATURES = [f"f{at}" for at in range(20)]
CLASSES = ["benign", "malignant"]
FORMS = ["clean.csv", "german.csv", "clean.csv.gz", "table.parquet", "arrays.npz", "mapped"]


def write(folder: Path, rows: int) -> None:
    import pyarrow
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)
    x, y = random.normal(50, 20, (rows, len(FEATURES))).round(4), random.integers(0, 2, rows)
    table = pyarrow.table(dict(zip(FEATURES, x.T, strict=True)) | {"label": np.take(CLASSES, y)})
    pyarrow.parquet.write_table(table, folder / "table.parquet")
    pyarrow.csv.write_csv(table, folder / "clean.csv")
    with (
        (folder / "clean.csv").open() as clean,
        (folder / "german.csv").open("w", encoding="utf-16") as german,
    ):
        german.writelines(line.replace(",", ";").replace(".", ",") for line in clean)
    with (folder / "clean.csv").open("rb") as clean, gzip.open(folder / "clean.csv.gz", "wb", 1) as packed:
        shutil.copyfileobj(clean, packed)
    np.savez(folder / "arrays.npz", x=x, y=y)
    (folder / "mapped").mkdir()
    np.save(folder / "mapped" / "x.npy", x)
    np.save(folder / "mapped" / "y.npy", y)


def megabytes(key: str) -> float:
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def read(path: str) -> None:
    from fedort.config.settings import Schema
    from fedort.core.signature import Field
    from fedort.data.loading import load

    if path.endswith(".parquet"):
        importlib.import_module("pyarrow.parquet")
    signature = (Field("x", "float32", (len(FEATURES),)), Field("target", "int64", (), True, 0, 1))
    schema = Schema(features=tuple(FEATURES), target=("label",), classes=tuple(CLASSES))
    before, started = megabytes("VmRSS"), time.process_time()
    digest = load(path, signature, schema=schema).digest()
    print(time.process_time() - started, megabytes("VmHWM") - before, digest)


def measure(rows: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), rows)
        command = [sys.executable, __file__, "--read"]
        lines = {form: subprocess.check_output([*command, f"{folder}/{form}"]).split() for form in FORMS}
    assert len({digest for *_, digest in lines.values()}) == 1, "the formats gave different examples"
    return {form: (float(seconds), float(memory)) for form, (seconds, memory, _) in lines.items()}


def main(few: int = 100_000, many: int = 1_000_000) -> None:
    small, large = measure(few), measure(many)
    print(f"| Form | Seconds, {few:,} | {many:,} | Ratio | MiB, {few:,} | {many:,} | Ratio |\n{'|---' * 7}|")
    for form in FORMS:
        (t, m), (big_t, big_m) = small[form], large[form]
        print(
            f"| {form} | {t:.2f} | {big_t:.2f} | {big_t / t:.1f} | {m:.0f} | {big_m:.0f} | {big_m / m:.1f} |"
        )


if __name__ == "__main__":
    read(sys.argv[2]) if sys.argv[1:2] == ["--read"] else main(*map(int, sys.argv[1:]))
