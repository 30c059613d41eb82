"""Federate all-MiniLM-L6-v2, with LoRA and a new head, to tell which package a docstring comes from.

Usage: pip install '.[text]' huggingface_hub && python examples/pretrained/minilm.py FOLDER

The text is that of Python's own standard library, so there is no data set to download.
"""

import ast
import json
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
from before_and_after import federate
from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")


def docstrings() -> dict[str, int]:
    """Each distinct docstring, with the number of its package."""
    labelled = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())) if "test" not in path.parts else ():
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    labelled[text] = label
    return labelled


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), folder / "minilm.onnx")
    shutil.copyfile(hf_hub_download(REPOSITORY, "tokenizer.json"), folder / "tokenizer.json")
    labelled = [json.dumps({"text": text, "label": label}) + "\n" for text, label in docstrings().items()]
    test, train = np.split(np.random.default_rng(0).permutation(len(labelled)), [len(labelled) // 5])
    for split, rows in (("train", train), ("test", test)):
        (folder / f"{split}.jsonl").write_text("".join(labelled[row] for row in rows))
    federate(Path(__file__).with_suffix(".toml"), folder)
