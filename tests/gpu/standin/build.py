"""Builds the stand-in for the CUDA wheel that is in use. Usage: python -m tests.gpu.standin.build FOLDER

It is one library, with a link for each of NVIDIA's. Put the folder on LD_LIBRARY_PATH.
"""

import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from fedort.engine import wheels

SOURCE = Path(__file__).with_name("standin.c")
LIBRARY = "libstandin.so"
VERSIONS = {"libcudart.so.11.0": 11080, "libcudart.so.12": 12080, "libcudart.so.13": 13000}
OPENED_LATER = ["libcuda.so.1", "libcudnn.so.9"]


def output_of(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def build(provider, folder):
    needed = re.findall(r"\[(libcu\S+)\]", output_of("readelf", "--dynamic", provider))
    versions = defaultdict(list)
    for name, version in re.findall(r"(\w+)@(libcu\S+)", output_of("nm", "-D", "--undefined-only", provider)):
        versions[version].append(name)
    looked_up = {
        name.decode() for name in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w+)(?=\0)", provider.read_bytes())
    }
    names = sorted({"cuInit", *looked_up, *(name for listed in versions.values() for name in listed)})

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "others.c").write_text("#include <stdlib.h>\n" + "".join(map(doing_nothing, names)))
    (folder / "versions.map").write_text(
        "".join(f"{v} {{ {'; '.join(n)}; }};\n" for v, n in versions.items())
    )
    version = next(VERSIONS[name] for name in needed if name in VERSIONS)
    options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-DVERSION={version}"]
    script = f"-Wl,--version-script={folder / 'versions.map'}"
    output_of("cc", *options, script, SOURCE, folder / "others.c", "-o", folder / LIBRARY)
    for name in {*needed, *OPENED_LATER}:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(LIBRARY)


def doing_nothing(name):
    """A function that standin.c may override."""
    if re.search("Create|PrimaryCtxRetain", name):
        return f"__attribute__((weak)) int {name}(void **made) {{ *made = calloc(1, 256); return 0; }}\n"
    return f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n"


if __name__ == "__main__":
    package = Path(wheels.import_runtime("onnxruntime").__file__).parent
    build(package / "capi/libonnxruntime_providers_cuda.so", Path(sys.argv[1]).absolute())
