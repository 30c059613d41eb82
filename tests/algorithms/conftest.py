import pytest

from fedort.algorithms.algorithm import Algorithm


@pytest.fixture
def written(tmp_path):
    """`written(step="…", finish="…")` saves an algorithm with those bodies, and gives its `strategy.name`."""

    def write(file="mine.py", rest="", **bodies):
        lines = ["import math", "import numpy as np", "import fedort", "class Mine(fedort.Algorithm):"]
        for name, body in bodies.items():
            if callable(getattr(Algorithm, name)):
                lines.append(f"    def {name}(self, client{', batch' * (name == 'step')}):")
                lines += [f"        {line}" for line in body.splitlines()]
            else:
                lines.append(f"    {name} = {body!r}")
        (tmp_path / file).write_text("\n".join([*lines, rest]))
        return f"{tmp_path / file}:Mine"

    return write
