import pytest

from fedort.algorithms.algorithm import Algorithm


@pytest.fixture
def written(tmp_path):
    """`written(step="…", finish="…")` saves an algorithm with those bodies, and gives its `strategy.name`.

    `server` is the body of a server rule, which then returns the mean Δ.
    """

    def write(server="", **bodies):
        lines = ["import math", "import numpy as np", "import fedort", "class Mine(fedort.Algorithm):"]
        for name, body in bodies.items():
            if callable(getattr(Algorithm, name)):
                lines.append(f"    def {name}(self, client{', batch' * (name == 'step')}):")
                lines += [f"        {line}" for line in body.splitlines()]
            else:
                lines.append(f"    {name} = {body!r}")
        if server:
            lines += ["class Rule:", "    def step(self, aggregate, state):", f"        {server}"]
            lines += ["        return aggregate.delta"]
            lines += ["def mine(): return fedort.strategies.Strategy(algorithm=Mine(), server_rule=Rule())"]
        (tmp_path / "mine.py").write_text("\n".join(lines))
        return f"{tmp_path / 'mine.py'}:{'mine' if server else 'Mine'}"

    return write
