"""Compiles the native kernels as fedort is installed. Where that cannot be done, it installs without them."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -fno-strict-aliasing"
LIBRARY_FLAGS = "-shared -fPIC -fvisibility=hidden"
INSTRUCTION_SETS = {"avx2": "-mavx2 -mfma", "avx512": "-mavx2 -mfma -mavx512f -mavx512dq -mavx512vl"}


def compile_for(instructions: str) -> Path | None:
    library = SOURCES.parent / "fedort" / "engine" / f"kernels_{instructions}.so"
    newest = max(path.stat().st_mtime for path in SOURCES.glob("*.*"))
    if library.exists() and library.stat().st_mtime > newest:
        return library
    compiler, own_flags = os.environ.get("CC", "cc"), os.environ.get("CFLAGS", "")
    command = shlex.split(f"{compiler} {FLAGS} {LIBRARY_FLAGS} {INSTRUCTION_SETS[instructions]} {own_flags}")
    partial = library.with_suffix(f".{os.getpid()}.so")  # a running program may have the old one mapped
    try:
        subprocess.run([*command, *sorted(SOURCES.glob("*.c")), "-lm", "-o", partial], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"fedort is installed without its {instructions} kernels: {error}", file=sys.stderr)
        library.unlink(missing_ok=True)
        return None
    return partial.replace(library)


class Kernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.machine() != "x86_64" or os.environ.get("FEDORT_KERNELS") == "0":
            return
        with ThreadPoolExecutor() as pool:
            built = [library for library in pool.map(compile_for, INSTRUCTION_SETS) if library]
        if built and version != "editable":
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{system}")
            build_data["artifacts"] += [library.relative_to(self.root).as_posix() for library in built]
