"""The CPU time of secure aggregation, for each device and for the server. It uses no network."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fedort.codecs.packing import Packing
from fedort.config.settings import UNCOMPRESSED, LocalSettings
from fedort.rounds.messages import Masking, Task, Update
from fedort.secure_aggregation.fixed_point import FixedPoint
from fedort.secure_aggregation.masker import Masker
from fedort.secure_aggregation.unmasker import Unmasker

MASKING = Masking(range=16, max_dropout=1 / 3, max_colluding=0.05)


def measure(clients: int, size: int, dropping: int) -> str:
    """Time one secure sum. Clients drop out after sharing their secrets, which costs the server most."""
    seconds = Counter[str]()

    @contextmanager
    def timed(party: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[party] += time.process_time() - start

    fixed = FixedPoint(
        Task("train", 1, 0, LocalSettings(), masking=MASKING), Packing(UNCOMPRESSED, {"delta": size}, size)
    )
    step, plain, devices = fixed.step(clients, clients), np.zeros(size), {}
    for client in map(str, range(clients)):
        with timed(client):
            devices[client] = Masker(MASKING, least=2)
    with timed("server"):
        server = Unmasker(
            {c: device.keys for c, device in devices.items()},
            MASKING,
            dict.fromkeys(devices, 2),
            size,
            fixed.nbytes,
        )

    for phase in "share", "mask", "reveal":
        with timed("server"):
            prompts = server.prompts()
        for client, prompt in prompts.items():
            if phase != "mask":
                with timed(client):
                    items = getattr(devices[client], phase)(prompt)
                with timed("server"):
                    server.take(client, items)
            elif int(client) >= dropping:
                plain += (
                    delta := np.random.default_rng(int(client)).normal(0, 0.01, size).astype(np.float32)
                )
                with timed(client):
                    content = fixed.encode(Update((client,), {"loss": 0}, {"delta": delta}), step)
                    devices[client].mask(prompt, content, size)
                with timed("server"):
                    server.add(client, content)
        with timed("server"):
            total = fixed.decode(server.finish(), step) if phase == "reveal" else server.advance()

    error = np.abs(total[0]["delta"] * step - plain).max() / (clients - dropping)
    server_seconds, graph = seconds.pop("server"), server.graph
    return (
        f"{dropping} of {clients} drop out (degree {graph.degree}, threshold {graph.threshold}): "
        f"the slowest device {max(seconds.values()):.3f} s, the server {server_seconds:.2f} s, "
        f"largest error in the mean {error:.1e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--parameters", type=int, default=1_000_000)
    arguments = parser.parse_args()
    for dropping in 0, 3 * arguments.clients // 10:
        print(measure(arguments.clients, arguments.parameters, dropping))
