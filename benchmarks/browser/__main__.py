"""One training step in Chromium against TensorFlow.js and native fedort, and the bytes of a first visit.

Usage: make bench-web [ARGS="--repeats 3"]. They take turns, each on one thread.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import fedort
from benchmarks.speed.contenders.architectures import CONVOLUTIONS, DENSE
from fedort.server.web.page import GZIPPED, build_page
from tests.support.browser import open_browser

ROOT = Path(__file__).parents[2]
TENSORFLOW = ["@tensorflow/tfjs@4.22.0", "@tensorflow/tfjs-backend-wasm@4.22.0"]
WORK = {"mlp": (10, 200), "lenet": (64, 20), "cnn": (64, 4)}  # the batch size, and the steps in a round
ROUNDS = 4  # of which the first only warms up
LR = 0.01


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def native(bundle: Path, batch_size: int, steps: int) -> float:
    random, seconds = np.random.default_rng(0), []
    data = (
        random.random((batch_size * steps, 1, 28, 28), np.float32),
        random.integers(10, size=batch_size * steps),
    )
    trainer = fedort.Trainer(bundle, lr=LR, fused=True)
    for _ in range(ROUNDS):
        began = time.perf_counter()
        trainer.fit(data, batch_size=batch_size)
        seconds.append((time.perf_counter() - began) / steps)
    return 1000 * statistics.median(seconds[1:])


def in_a_tab(browser, origin: str, bundle: Path, batch_size: int, steps: int) -> float:
    """The real client, as the only device of a real server."""
    table = {"rounds": ROUNDS, "model": {"path": str(bundle)}, "round": {"clients": 1}}
    experiment = fedort.Experiment.from_dict(table | {"local": {"batch_size": batch_size, "lr": LR}})
    with (
        tempfile.TemporaryDirectory() as run,
        fedort.Server(
            experiment, run, listen="127.0.0.1:0", web="127.0.0.1:0", web_origins=[origin]
        ) as server,
    ):
        return statistics.median(
            browser.run("return fedort(...arguments)", server.web_url, batch_size * steps)[1:]
        )


def in_tensorflow(browser, backend: str, model: str, batch_size: int, steps: int) -> float | str:
    """Its time, or why it cannot train the model."""
    layers = json.loads(json.dumps([CONVOLUTIONS.get(model, []), DENSE[model]]))
    steps = steps if backend == "wasm" else max(1, steps // 10)
    result = browser.run("return tensorflow(...arguments)", backend, *layers, batch_size, steps, ROUNDS, LR)
    return result if isinstance(result, str) else statistics.median(result[1:])


def first_visit(bundle: Path, folder: Path) -> dict[str, int]:
    """The bytes of each of the page's files, as the server sends them."""
    names = [path.name for path in build_page().iterdir() if path.suffix not in (GZIPPED, ".txt")]
    experiment = {"rounds": 1, "model": {"path": str(bundle)}, "round": {"clients": 1}}
    with fedort.Server(experiment, folder, listen="127.0.0.1:0", web="127.0.0.1:0") as server:
        requests = {
            n: urllib.request.Request(server.web_url + n, headers={"accept-encoding": "gzip"}) for n in names
        }
        return {
            name: len(urllib.request.urlopen(request).read()) for name, request in sorted(requests.items())
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.browser", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, site = parser.parse_args().repeats, ROOT / "build" / "browser-bench"
    site.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["npm", "install", "--silent", "--ignore-scripts", "--prefix", site, *TENSORFLOW], check=True
    )
    subprocess.run(["node", ROOT / "client/web/build.mjs", site], check=True)
    shutil.copy(Path(__file__).with_name("index.html"), site)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site)) as files,
        tempfile.TemporaryDirectory() as scratch,
        open_browser() as browser,
    ):
        threading.Thread(target=files.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{files.server_port}"
        browser.driver.set_script_timeout(600)
        browser.driver.command_executor.client_config.timeout = 600
        for model, work in WORK.items():
            bundle = fedort.prepare({"rounds": 1, "model": {"name": model}}, Path(scratch, model))
            contenders = {
                "native fedort": partial(native, bundle),
                "fedort in Chromium": partial(in_a_tab, browser, origin, bundle),
                "TensorFlow.js, wasm": partial(in_tensorflow, browser, "wasm", model),
                "TensorFlow.js, cpu": partial(in_tensorflow, browser, "cpu", model),
            }
            turns = defaultdict(list)
            for name, contender in [*contenders.items()] * repeats:
                browser.open(origin)
                turns[name].append(contender(*work))
            print(f"{model}, batch {work[0]}: ms a step")
            for name, results in turns.items():
                figure = results[0] if isinstance(results[0], str) else f"{statistics.median(results):.3g}"
                print(f"  {name:22}{figure}")
        sizes = first_visit(bundle, Path(scratch, "run"))
        files.shutdown()
    print(
        f"A first visit: {sum(sizes.values()):,} bytes",
        *(f"  {n:30}{s:>10,}" for n, s in sizes.items()),
        sep="\n",
    )


if __name__ == "__main__":
    main()
